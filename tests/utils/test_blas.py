import scipy.linalg  # noqa: F401  It loads a pool of its own.
import threadpoolctl

from unitprune.utils import blas


def threads():
    pools = threadpoolctl.threadpool_info()
    # OpenCV brings a BLAS that has no threads.
    threaded = [pool for pool in pools if pool.get("threading_layer") != "disabled"]
    return {pool["num_threads"] for pool in threaded if pool["user_api"] == "blas"}


def test_only_small_matrices_get_one_thread_and_only_meanwhile():
    with threadpoolctl.threadpool_limits(2, "blas"):
        with blas.threads_for(100):
            assert threads() == {1}
        with blas.threads_for(5000):
            assert threads() == {2}
