"""The prototxts of a saved run, which test and train it again from its folder."""

from caffe.data.splits import DESCRIPTION
from caffe.engine.description import may_run_in
from caffe.engine.prediction import copied
from caffe.proto import caffe_pb2
from caffe.proto.files import parse_text, to_text
from caffe.study.data import StudyData
from caffe.study.design import Run, digest
from caffe.study.templates import epoch_length, file_fields, read_from

_STUDY = "../.."


def stored_name(name: str) -> str:
    """Where a study's folder keeps a file that its design names."""
    return f"files/{name if name.endswith('.py') else digest(name)[:8]}"


def prototxts(run: Run, data: StudyData) -> dict[str, bytes]:
    parse_text(run.cell.net, "net", designed := caffe_pb2.NetParameter())
    parse_text(run.cell.solver, "solver", solver := caffe_pb2.SolverParameter())
    for message, name in file_fields(designed):
        setattr(message, name, f"{_STUDY}/{stored_name(getattr(message, name))}")
    layers = []
    for layer in designed.layer:
        phases = [p for p in (caffe_pb2.TRAIN, caffe_pb2.TEST) if may_run_in(layer, p)]
        for phase in phases if layer.type == "Data" else ():
            layers.append(own := copied(layer))
            read_from(own, f"{_STUDY}/{DESCRIPTION}#{('train', 'test')[phase]}", phase)
            if len(phases) > 1:
                del own.include[:], own.exclude[:]
                own.include.add(phase=phase)
        if layer.type != "Data":
            layers.append(copied(layer))
    del designed.layer[:]
    designed.layer.extend(layers)
    solver.MergeFrom(
        caffe_pb2.SolverParameter(
            net="train_test.prototxt",
            paths_from_solver_folder=True,
            random_seed=run.seed,
            test_iter=[0],
            test_interval=epoch_length(solver, designed, data) * run.test_every,
            snapshot_prefix="again/model",
        )
    )
    return {
        "train_test.prototxt": to_text(designed).encode(),
        "solver.prototxt": to_text(solver).encode(),
    }
