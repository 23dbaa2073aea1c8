"""Threads, awkward arrays, tensors past 2^31 elements and odd names, on a GPU."""

import pickle

import numpy as np
import pytest

import refcomp
from refcomp.jit_cuda.target import cupy
from tests import stress_support as stress
from tests.cuda_support import needs_gpu
from tests.stress_support import as_func, as_graph

pytestmark = needs_gpu
either_kind = pytest.mark.parametrize("kind", [as_func, as_graph])


def test_eight_threads_build_and_call_at_once():
    stress.build_and_call_at_once("cuda", widths=1)


def test_eight_threads_share_a_session_with_varying_shapes():
    stress.share_a_session("cuda")


@either_kind
def test_awkward_arrays_on_the_host(kind):
    stress.awkward_arrays("cuda", np, kind)


@either_kind
def test_awkward_arrays_on_the_card(kind):
    stress.awkward_arrays("cuda", cupy(), kind)


@either_kind
def test_odd_names(kind):
    stress.check_oddly_named(refcomp.build(stress.oddly_named(kind), "cuda"))


@either_kind
def test_a_kernel_that_has_run_can_be_pickled(kind):
    stress.check_layer(kernel := refcomp.build(stress.layer(kind, 16), "cuda"), 16, 20)
    stress.check_layer(pickle.loads(pickle.dumps(kernel)), 16, 21)


@pytest.fixture(scope="module")
def matrix():
    if cupy().cuda.Device().mem_info[1] < 8 << 30:
        pytest.skip("needs 8 GiB on the card")
    yield stress.huge_matrix(cupy())
    cupy().get_default_memory_pool().free_all_blocks()


@either_kind
@pytest.mark.parametrize("job", stress.HUGE_JOBS)
def test_a_tensor_of_more_than_two_billion_elements(job, kind, matrix):
    stress.huge_job("cuda", kind, job, cupy(), matrix)
