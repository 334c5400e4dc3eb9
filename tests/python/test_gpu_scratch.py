"""A call's scratch memory is PyTorch's to see, to use again and to free."""

import gc

import pytest
import torch

from small_layer import H, K, make_layer, make_weights, needs_gpu, same, tokens

pytestmark = needs_gpu

MANY = 16384
# Each slot's output alone.
SCRATCH_BYTES = 2 * MANY * K * H


@pytest.fixture
def layer():
    layer = make_layer(make_weights(torch.Tensor.cuda))
    layer(tokens(1).cuda())
    return layer


def reserved_after_emptying():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def capture(layer, x, out):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer(x, out)
    return graph


@pytest.mark.parametrize("named", [{}, {"counts": None, "skip": None}])
def test_it_comes_from_pytorch_and_goes_back_on_every_stream(layer, named):
    x = tokens(MANY).cuda()
    out, expected = torch.empty_like(x), layer(x)
    before = reserved_after_emptying()
    for stream in [torch.cuda.Stream() for _ in range(4)]:
        torch.cuda.reset_peak_memory_stats()
        with torch.cuda.stream(stream):
            layer(x, out, **named)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() >= SCRATCH_BYTES
        stream.synchronize()
        assert same(out, expected)
    assert reserved_after_emptying() == before


def test_it_may_hold_anything(layer):
    x = tokens(MANY).cuda()
    out, expected = torch.empty_like(x), layer(x)
    reserved_after_emptying()
    torch.full((4 * SCRATCH_BYTES,), 0xFF, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    layer(x, out)
    assert torch.cuda.memory_reserved() == reserved
    assert same(out, expected)


def test_a_full_allocator_is_reported_in_pytorchs_words(layer):
    x = tokens(MANY).cuda()
    out, expected = torch.empty_like(x), layer(x)
    torch.cuda.set_per_process_memory_fraction(
        reserved_after_emptying() / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.raises(RuntimeError, match=r"CUDA out of memory\."):
            layer(x, out)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert same(layer(x, out), expected)


def test_a_graphs_memory_is_in_its_pool_and_ends_with_it(layer):
    x = tokens(MANY).cuda()
    before = reserved_after_emptying()
    graph = capture(layer, x, x)
    assert reserved_after_emptying() - before >= SCRATCH_BYTES
    del graph
    assert reserved_after_emptying() == before


def test_graphs_with_their_own_pools_replay_at_once(layer):
    inputs = [tokens(count, seed=count).cuda() for count in (7, 300)]
    outputs = [torch.empty_like(x) for x in inputs]
    graphs = [capture(layer, x, out) for x, out in zip(inputs, outputs, strict=True)]
    expected = [layer(x) for x in inputs]
    streams = [torch.cuda.Stream() for _ in graphs]
    wrong = torch.zeros(2, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    for _ in range(500):
        for i, graph in enumerate(graphs):
            with torch.cuda.stream(streams[i]):
                graph.replay()
                wrong[i] += (outputs[i] != expected[i]).sum()
    torch.cuda.synchronize()
    assert wrong.tolist() == [0, 0]
