"""Today's training recipe, which can take the place of a paper's."""

from caffe.models.images import Images
from caffe.models.project import Project

RECIPES = ("paper", "modern")
BATCH, FEW_IMAGES = 32, 10_000


def modernise(project: Project, images: Images) -> None:
    solver, layers = project.solver, project.train_test.layer
    for field in ("gamma", "stepvalue", "clip_gradients"):
        solver.ClearField(field)
    solver.type, solver.lr_policy = "AdamW", "cosine"
    solver.base_lr, solver.weight_decay = 2e-3, 0.05
    solver.warmup_iter = solver.max_iter // 20
    solver.ema_decay = round(1 - 1 / min(max(solver.max_iter // 20, 2), 5000), 4)
    layers[-1].loss_param.label_smoothing = 0.1
    transform = layers[0].transform_param
    transform.erase_probability = 0.25
    if layers[0].data_param.batch_size > 1:
        transform.mixup_alpha, transform.cutmix_alpha = 0.2, 1
    if images.channels == 3:  # the grey sets include digits, which a mirror would change
        transform.mirror = True
    if images.channels == 3 and images.white:
        transform.brightness = transform.contrast = transform.saturation = 0.2
        transform.hue = 0.02
