"""Trained models, and builders of the models that `caffe new` writes."""

from caffe.models.builders import NAMES, build
from caffe.models.project import Project
from caffe.models.qcnn import INITIALISATIONS, MODELS
from caffe.models.resnets import RESNETS

__all__ = ["INITIALISATIONS", "MODELS", "NAMES", "RESNETS", "Project", "build"]
