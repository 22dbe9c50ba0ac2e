"""Builders of the models that `caffe new` writes."""

from caffe.models.project import Project
from caffe.models.qcnn import INITIALISATIONS, MODELS, build

__all__ = ["INITIALISATIONS", "MODELS", "Project", "build"]
