"""Non-maximum suppression, over lists of boxes that are sorted by falling score."""

from caffe.export.onnx.nodes import Nodes, Size, Tensor


def best_first(op: Nodes, scores: Tensor, count: Size) -> list[Tensor]:
    """The values and the indices, along the last axis. Ties keep their order."""
    return op.several(2, "TopK", scores, op.vector([count]), axis=-1)


def _corners(op: Nodes, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """A box that is inside out becomes empty. ONNX would turn it round."""
    low, high = op.several(2, "Split", boxes, axis=-1)
    return low, op("Max", low, high)


def survivors(op: Nodes, boxes: Tensor, admitted: Tensor, overlap: float, most: Size) -> Tensor:
    """Of (lists, length, 4) boxes, the flat indices of those that stay, list by list."""
    length = op.size(admitted, 1)
    # Ranks stand in for the scores, so that no runtime has a tie to break.
    ranks = op("Where", admitted, op.floats(length) - op.count_to(length), -1.0)
    kept = op(
        "NonMaxSuppression",
        op("Concat", *_corners(op, boxes), axis=-1),
        op.unsqueeze(ranks, 1),
        op.vector([most]),
        [min(overlap, 1.0)],
        [0.0],
    )
    return op("Gather", kept, 0, axis=1) * length + op("Gather", kept, 2, axis=1)


def adaptive_survivors(
    op: Nodes, boxes: Tensor, admitted: Tensor, overlap: float, eta: float
) -> Tensor:
    """The same for a limit that falls with each box that stays, which takes a loop."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        return op("ReduceProd", op("Relu", high - low), axes=[-1])

    # Each is (length, lists, ...).
    lows, highs = _corners(op, op("Transpose", boxes, perm=[1, 0, 2]))
    flags = op.unsqueeze(op("Transpose", op.floats(admitted), perm=[1, 0]), 2)

    def step(
        worst: Tensor, limit: Tensor, lows: Tensor, highs: Tensor, place: Tensor, flag: Tensor
    ) -> list[Tensor]:
        """`worst` is each box's largest overlap with one that has stayed."""
        low, high, own_worst = (op("Gather", x, op.integers(place)) for x in (lows, highs, worst))
        stays = flag * op.floats(own_worst <= limit)
        shared = area(op("Max", lows, low), op("Min", highs, high))
        overlaps = shared / op("Max", area(lows, highs) + area(low, high) - shared, 1e-30)
        lowered = op("Where", stays * limit > 0.5, limit * eta, limit)
        return [op("Max", worst, overlaps * stays), lowered, lows, highs, stays]

    length, lists = op.size(flags, 0), op.size(flags, 1)
    # The corners are states because OpenVINO's Scan reads only constants from outside.
    states = [op.full([length, lists, 1], 0.0), op.full([lists, 1], overlap), lows, highs]
    *_, stay = op.scan(step, states, op.count_to(length), flags)
    return op.nonzero(op("Transpose", stay, perm=[1, 0, 2]))
