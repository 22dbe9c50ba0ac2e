"""Write the models folder from the builders."""

from pathlib import Path

from caffe import models

if __name__ == "__main__":
    for name in models.MODELS:
        models.build(name).write(Path(__file__).parents[1] / "models" / name, overwrite=True)
