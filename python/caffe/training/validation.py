"""Holds training records out for a test net, and refuses data that would leak or fall apart."""

from itertools import combinations

from caffe._core import Error
from caffe.data import arrays, sources
from caffe.engine.description import Description, PlacedLayer
from caffe.engine.net import Net
from caffe.engine.prediction import copied
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import Block


def _sources(description: Description, state: Message) -> list[PlacedLayer]:
    included = description.included(state)
    return [x for x in included if not x.param.bottom and x.param.type in sources.TYPES]


def hold_out(training: Description, state: Message, share: float, test: Description) -> Description:
    """Changes the training net, and returns the test net with the held-out records as its data."""
    if not (trained_on := _sources(training, state)):
        raise Error(f"{training.origin}: validation needs a Data or ImageData layer")
    layers = []
    for placed in trained_on:
        own = sources.own_settings(placed.param)
        if own.validation:
            raise Error(
                f"{placed.place}: it has a validation of its own. Remove that or the solver's"
            )
        own.validation = share
        layer = copied(placed.param)
        twins = (x for x in test.param.layer if x.top == layer.top and x.type in sources.TYPES)
        twin = next((x for x in twins if x.transform_param != layer.transform_param), layer)
        layer.transform_param.CopyFrom(sources.for_tests(twin.transform_param))
        sources.own_settings(layer).shuffle = False
        sources.own_settings(layer).rand_skip = 0
        for field in ("include", "exclude", "phase"):
            layer.ClearField(field)
        layers.append(layer)
    fed = {top for layer in layers for top in layer.top}
    layers += [x for x in test.param.layer if x.bottom or fed.isdisjoint(x.top)]
    return Description(
        caffe_pb2.NetParameter(name=test.param.name, layer=layers), Block(test.origin.file)
    )


def check_sources(training: Net, tests: list[Net]) -> None:
    own = [training.graph.nodes[index] for index in training.runner.records]
    for node in (net.graph.nodes[index] for net in tests for index in net.runner.records):
        tested = sources.own_settings(node.param)
        for trained in (sources.own_settings(x.param) for x in own):
            if tested.source == trained.source and 0 != tested.validation != trained.validation:
                raise Error(
                    f"{node.place}: training would see the records that it tests on. Give the "
                    f"training layer validation: {tested.validation:g} too"
                )
    counts = training.runner.record_counts
    of_arrays = (node for node in own if arrays.is_source(node.param.data_param.source))
    for pair in combinations(of_arrays, 2):
        settings = [node.param.data_param for node in pair]
        shuffles = any(
            x.shuffle if x.HasField("shuffle") else len(node.top) > 1
            for x, node in zip(settings, pair, strict=True)
        )
        are_twins = settings[0].source == settings[1].source and len(pair[1].top) > 1
        if shuffles and counts[pair[0].index] == counts[pair[1].index] and not are_twins:
            raise Error(
                f'{pair[1].place}: its rows would be shuffled apart from "{pair[0].name}". '
                "Give one Data layer all the arrays, with a top for each"
            )
