"""Write the models folder from the builders."""

from pathlib import Path

from caffe import models

if __name__ == "__main__":
    for name in (*models.MODELS, *(name for name in models.RESNETS if name.endswith("-26"))):
        models.build(name).write(Path(__file__).parents[1] / "models" / name, overwrite=True)
