from tests.gpu.measure import kernel_seconds


def test_a_kernel_belongs_to_the_section_in_which_it_was_launched():
    def event(category, name, start, length, correlation=None):
        times = {"ts": start, "dur": length, "args": {"correlation": correlation}}
        return {"cat": category, "name": name, **times}

    events = [
        event("user_annotation", "forward", 0, 10),
        event("user_annotation", "backward", 20, 10),
        event("cuda_runtime", "cudaLaunchKernel", 5, 1, 1),
        event("cuda_runtime", "cudaLaunchKernel", 15, 1, 2),
        event("cuda_runtime", "cudaGraphLaunch", 25, 1, 3),
        event("kernel", "runs during backward", 21, 1e6, 1),
        event("kernel", "in no section", 2e6, 1e6, 2),
        event("kernel", "in the graph", 3e6, 2e6, 3),
        event("gpu_memset", "in the graph", 5e6, 1e6, 3),
    ]
    assert kernel_seconds(events) == {"forward": 1, "backward": 3}
