"""One NVIDIA card of each architecture, with the limits in the CUDA programming guide."""

from caffe._core import GpuProperties


def _card(name: str, architecture: int, multiprocessors: int, gib: int, kib: int) -> GpuProperties:
    reserved = 1 << 10 if architecture >= 80 else 0
    return GpuProperties(
        name=name,
        architecture=architecture,
        multiprocessors=multiprocessors,
        memory_bytes=gib << 30,
        shared_bytes=(kib << 10) - reserved,
        pooled_shared_bytes=kib << 10,
        reserved_shared_bytes=reserved,
        registers=1 << 16,
    )


CARDS = {
    card.name: card
    for card in (
        _card("T4", 75, 40, 15, 64),
        _card("A100", 80, 108, 40, 164),
        _card("RTX3090", 86, 82, 24, 100),
        _card("L4", 89, 58, 22, 100),
        _card("H100", 90, 132, 80, 228),
        _card("B200", 100, 148, 180, 228),
        _card("RTX5090", 120, 170, 32, 100),
    )
}
