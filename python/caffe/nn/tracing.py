"""A call as a pair of PyTorch operators, for torch.compile, torch.export and meta tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from caffe._core import Error
from caffe.nn.compiled import Compiled, Kind, compiled
from caffe.nn.recipe import STATISTIC, Recipe, tensors_in

# A Recipe's fields, then the rest of a Kind that the tensors do not show.
_SETTINGS = (
    "str net, int[] inputs, int[] weights, int[] outputs, bool training, int axis, bool draws, "
    "bool[] channels_last, bool[] wants_gradient"
)


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise Error("caffe.nn has no double backward, which create_graph=True asks for")


def constant(setting: float) -> float:
    """For a recipe's text, where torch.compile would make a module's float a symbol."""
    if torch.compiler.is_compiling():
        return torch.fx.experimental.symbolic_shapes.guard_scalar(setting)  # type: ignore[no-any-return]
    return setting


def _compiled(device: Any, shapes: Sequence[Sequence[int]], settings: Sequence[Any]) -> Compiled:
    """Turning a symbolic size into a number makes PyTorch compile again for another."""
    plain: list[Any] = [tuple(each) if isinstance(each, list) else each for each in settings]
    sizes = tuple(tuple(map(int, shape)) for shape in shapes)
    return compiled(Kind(Recipe(*plain[:-2]), device, torch.get_num_threads(), sizes, *plain[-2:]))


def _statistics(recipe: Recipe) -> list[int]:
    forms = [*recipe.inputs, *[form for form in recipe.weights for _ in range(tensors_in(form))]]
    return [i for i, form in enumerate(forms) if form == STATISTIC]


def _results(given: list[Tensor], seed: Tensor | None, settings: Any, runs: bool) -> list[Tensor]:
    """The outputs, the tape, the state and the new statistics, since an operator that has a
    derivative may change none of its arguments."""
    net, given = _compiled(given[0].device, [x.shape for x in given], settings), list(given)
    state, statistics = net.state(seed), _statistics(net.kind.recipe)
    for index in statistics:
        given[index] = given[index].clone()
    results = net.forward(given, state) if runs else net.results()
    state = given[0].new_empty(0, dtype=torch.int64) if state is None else state
    return [*results, state, *(given[index] for index in statistics)]


def _for_backward(tape: Tensor, sizes: list[int], axes: list[int], settings: Any) -> Compiled:
    each = iter(sizes)
    return _compiled(tape.device, [[next(each) for _ in range(n)] for n in axes], settings)


def _backward(*arguments: Any) -> list[Tensor]:
    read, tape, state, gradients, sizes, axes, *settings = arguments
    return _for_backward(tape, sizes, axes, settings).backward(read, tape, state, gradients)


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    _, tape, _, _, sizes, axes, *settings = arguments
    return _for_backward(tape, sizes, axes, settings).gradients()


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    given, _, *ctx.settings = inputs
    net = ctx.net = _compiled(given[0].device, [x.shape for x in given], ctx.settings)
    count = len(net.kind.recipe.outputs)
    ctx.mark_non_differentiable(*output[count:])
    ctx.save_for_backward(*output[count : count + 2], *[given[i] for i in net.read_backward])


def _differentiate(ctx: Any, output_gradients: list[Tensor]) -> Any:
    refuse_double_backward()
    net, (tape, state, *read) = ctx.net, ctx.saved_tensors
    shapes = net.kind.shapes
    gradients = torch.ops.caffe.backward(
        read,
        tape,
        state,
        output_gradients[: len(net.kind.recipe.outputs)],
        [size for shape in shapes for size in shape],
        [len(shape) for shape in shapes],
        *ctx.settings,
    )
    found = dict(zip(net.with_gradient, gradients, strict=True))
    nothing: list[Any] = [[] if each == [] else None for each in ctx.settings]
    return [found.get(i) for i in range(len(shapes))], None, *nothing


_forward_operator = torch.library.custom_op(
    "caffe::forward",
    lambda given, seed, *settings: _results(given, seed, settings, True),
    mutates_args=(),
    schema=f"(Tensor[] given, Tensor? seed, {_SETTINGS}) -> Tensor[]",
)
_forward_operator.register_fake(
    lambda given, seed, *settings: _results(given, seed, settings, False)
)
_forward_operator.register_autograd(_differentiate, setup_context=_save)
torch.library.custom_op(
    "caffe::backward",
    _backward,
    mutates_args=(),
    schema="(Tensor[] read, Tensor tape, Tensor state, Tensor[] gradients, int[] sizes, "
    f"int[] axes, {_SETTINGS}) -> Tensor[]",
).register_fake(_backward_shapes)


def call(
    recipe: Recipe,
    given: list[Tensor],
    channels_last: Sequence[bool],
    wants_gradient: Sequence[bool],
    seed: Tensor | None,
) -> list[Tensor]:
    results = torch.ops.caffe.forward(given, seed, *recipe, channels_last, wants_gradient)
    count = len(recipe.outputs)
    for number, index in enumerate(_statistics(recipe)):
        given[index].copy_(results[count + 2 + number])
    return list(results[:count])
