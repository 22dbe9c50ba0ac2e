"""The definitions of the forks' layers in float64, written for clarity."""

import itertools
import math

import numpy as np


def half_away(value):
    return math.copysign(math.floor(abs(value) + 0.5), value)


def resizing_matrix(size, outputs, pad_beg=0, pad_end=0):
    """Bilinear with aligned corners, as (outputs, size)."""
    positions = np.linspace(-pad_beg, size - 1 + pad_end, outputs)
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(size)), 0)


def priors(cells, image, sizes, steps=None, offset=0.5):
    """`sizes` are the (width, height) of a cell's boxes. The other pairs are (height, width)."""
    steps = steps or np.divide(image, cells)
    boxes = []
    for y, x, size in itertools.product(*map(range, cells), np.array(sizes, float)):
        centre = np.array([(x + offset) * steps[1], (y + offset) * steps[0]])
        boxes.append(np.concatenate([centre - size / 2, centre + size / 2]) / (image[::-1] * 2))
    return np.array(boxes)


def overlap(a, b, margin):
    def area(box):
        return np.maximum(box[2:] - box[:2] + margin, 0).prod()

    shared = area(np.concatenate([np.maximum(a[:2], b[:2]), np.minimum(a[2:], b[2:])]))
    return shared / (area(a) + area(b) - shared) if shared else 0


def suppress(boxes, order, threshold, eta=1, margin=0):
    kept = []
    for i in order:
        if all(overlap(boxes[i], boxes[k], margin) <= threshold for k in kept):
            kept.append(i)
            threshold *= eta if threshold > 0.5 else 1
    return kept


def decode(boxes, t, code):
    size = boxes[:, 2:] - boxes[:, :2]
    if code == "CENTER_SIZE":
        centre = (boxes[:, :2] + boxes[:, 2:]) / 2 + t[:, :2] * size
        half = size * np.exp(t[:, 2:]) / 2
        return np.hstack([centre - half, centre + half])
    return boxes + t * (np.hstack([size, size]) if code == "CORNER_SIZE" else 1)


def detections(offsets, scores, prior_blob, **settings):
    """The settings are a DetectionOutputParameter's."""
    nms, classes = settings.get("nms_param", {}), settings["num_classes"]
    boxes, variances = np.reshape(prior_blob, (2, -1, 4)).astype(float)
    if settings.get("variance_encoded_in_target"):
        variances = 1
    rows = []
    for image in range(len(scores)):
        found = []
        moves = offsets[image].reshape(len(boxes), -1, 4)
        for label in set(range(classes)) - {settings.get("background_label_id", 0)}:
            t = moves[:, label % moves.shape[1]] * variances
            decoded = decode(boxes, t, settings.get("code_type"))
            if settings.get("clip"):
                decoded = decoded.clip(0, 1)
            own = scores[image].reshape(-1, classes)[:, label].astype(float)
            order = np.argsort(-own, kind="stable")
            order = order[own[order] > settings.get("confidence_threshold", -np.inf)]
            kept = suppress(
                decoded, order[: nms.get("top_k")], nms.get("nms_threshold", 0.3), nms.get("eta", 1)
            )
            found += [[image, label, own[i], *decoded[i]] for i in kept]
        best = sorted(found, key=lambda row: (-row[2], row[1]))[: settings.get("keep_top_k")]
        rows += sorted(best, key=lambda row: row[1])
    return np.array(rows or [[image] + [-1] * 6 for image in range(len(scores))])[None, None]


def proposals(scores, deltas, image, **settings):
    """The regions and their scores. The settings are a ProposalParameter's."""
    base, stride = settings.get("base_size", 16), settings.get("feat_stride", 16)
    sizes = []
    for ratio in settings.get("ratio", [0.5, 1, 2]):
        width = half_away(base / math.sqrt(ratio))
        pair = np.array([width, half_away(width * ratio)])
        sizes += [pair * scale for scale in settings.get("scale", [8, 16, 32])]
    boxes, values = [], []
    for y, x, a in np.ndindex(*scores.shape[2:], len(sizes)):
        corner = (base - 1) / 2 - (sizes[a] - 1) / 2 + np.array([x, y]) * stride
        move = deltas[0, 4 * a : 4 * a + 4, y, x].astype(float)
        centre, half = corner + sizes[a] * (0.5 + move[:2]), sizes[a] * np.exp(move[2:]) / 2
        box = np.clip([centre - half, centre + half], 0, [image[1] - 1, image[0] - 1])
        is_small = (box[1] - box[0] + 1).min() < settings.get("min_size", 16) * image[2]
        if not (is_small and settings.get("drop_small")):
            boxes.append(box.ravel())
            values.append(0 if is_small else scores[0, len(sizes) + a, y, x])
    order = np.argsort(np.negative(values), kind="stable")[: settings.get("pre_nms_topn", 6000)]
    kept = suppress(boxes, order, settings.get("nms_thresh", 0.7), margin=1)
    kept = kept[: settings.get("post_nms_topn", 300)]
    return np.reshape([[0, *boxes[i]] for i in kept], (-1, 5)), np.array(values)[kept]


def _bin(first, end):
    return slice(max(int(first), 0), max(int(end), 0))


def whole_bins(low, high, scale, count):
    """The edges are defined in float32."""
    first, last = (half_away(np.float32(edge) * np.float32(scale)) for edge in (low, high))
    steps = np.arange(count + 1, dtype="f") * (np.float32(max(last - first + 1, 1)) / count)
    return [_bin(first + np.floor(a), first + np.ceil(b)) for a, b in itertools.pairwise(steps)]


def fractional_bins(low, high, scale, count):
    first, end = np.float32([half_away(low), half_away(high) + 1]) * np.float32(scale)
    edges = first + np.arange(count + 1, dtype="f") * (max(end - first, np.float32(0.1)) / count)
    return [_bin(np.floor(a), np.ceil(b)) for a, b in itertools.pairwise(edges)]


def region_pooling(x, regions, dy, scale, position_sensitive):
    """The top, which has the shape of its gradient, and the bottom's gradient."""
    y, dx = np.zeros(dy.shape), np.zeros(x.shape)
    bins, (rows, columns) = fractional_bins if position_sensitive else whole_bins, dy.shape[2:]
    for r, (item, left, top, right, bottom) in enumerate(regions):
        down, across = bins(top, bottom, scale, rows), bins(left, right, scale, columns)
        for c, i, j in np.ndindex(dy.shape[1:]):
            channel = (c * rows + i) * columns + j if position_sensitive else c
            where = int(item), channel, down[i], across[j]
            if not x[where].size:
                continue
            weights = np.full(x[where].shape, 1 / x[where].size if position_sensitive else 0.0)
            if not position_sensitive:
                weights.flat[x[where].argmax()] = 1
            y[r, c, i, j] = (weights * x[where]).sum()
            dx[where] += weights * dy[r, c, i, j]
    return y, dx
