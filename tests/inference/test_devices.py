"""Test GPU selection on a mock machine whose GPUs compute on the CPU."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from halfmode import InputError, galaxies, lensing
from halfmode.inference import devices
from halfmode.inference.devices import choose_device
from halfmode.lensing.simulation import renderers
from halfmode.runtime import gpus
from halfmode.runtime.progress import warn_once


@pytest.fixture
def machine(monkeypatch):
    """Mock four GPUs. `machine.fault` is applied to each of their self-test results."""
    state, run_self_test = SimpleNamespace(fault=lambda result: result, tested_indices=[]), devices._run_self_test

    def run_mock_self_test(device):
        results = run_self_test(torch.device("cpu"))
        if device.type == "cpu":
            return results
        state.tested_indices.append(device.index)
        return [state.fault(result) for result in results]

    monkeypatch.setattr(devices, "_run_self_test", run_mock_self_test)
    monkeypatch.setattr(gpus, "version", lambda name: "2.13.0+cu130")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    devices._is_consistent_with_cpu.cache_clear()
    warn_once.cache_clear()
    yield state
    devices._is_consistent_with_cpu.cache_clear()


def simulate_unsupported_gpu(result):
    warnings.warn("Found GPU0 Tesla V100 which is of cuda capability 7.0.\nMore lines", stacklevel=1)
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nFor debugging, ...")


def test_consistent_gpu_is_selected_after_one_self_test(machine, caplog):
    machine.fault = lambda result: result * 1.002  # the size of TF32 rounding errors
    rng_state = torch.get_rng_state()
    assert choose_device("auto") == choose_device("cuda") == torch.device("cuda", 1)
    assert machine.tested_indices == [1]
    assert not caplog.messages
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (simulate_unsupported_gpu, "no kernel image"),
        (lambda result: result * 1.1, "differed"),
        (lambda x: x * np.nan, "differed"),
    ],
)
def test_failed_self_test_falls_back_to_cpu_with_one_warning(machine, caplog, recwarn, fault, reason):
    machine.fault = fault
    assert choose_device("auto") == choose_device("auto") == torch.device("cpu")
    (line,) = caplog.messages
    assert reason in line and "\n" not in line
    with pytest.raises(InputError, match=f"{reason}.*--device cpu"):
        lensing.Simulator("zhang2022", device="cuda")
    assert not [warning for warning in recwarn if "V100" in str(warning.message)]


@pytest.mark.parametrize(("driver", "warning_count"), [(None, 0), ("nvidia-smi", 1)])
def test_cpu_only_torch_is_reported_only_if_gpu_driver_exists(machine, monkeypatch, caplog, driver, warning_count):
    monkeypatch.setattr(gpus, "version", lambda name: "2.13.0+cpu")
    monkeypatch.setattr(gpus.shutil, "which", lambda name: driver)
    assert choose_device("auto").type == "cpu"
    assert caplog.messages == ["Computing on the CPU: torch is a CPU-only build"] * warning_count


def test_torchrun_rank_renders_and_trains_on_its_local_gpu(machine, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(renderers, "find_spec", lambda name: name)
    monkeypatch.setattr(renderers, "_measure_self_test_error", lambda gpu: 0.0)
    with ThreadPoolExecutor(1) as loader:
        simulator = loader.submit(lensing.Simulator, "zhang2022", device="auto").result()
    assert simulator.renderer.device == choose_device("auto") == torch.device("cuda", 2)
    assert machine.tested_indices == [2]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "5")
    with pytest.raises(InputError, match="5 processes need a GPU each"):
        choose_device("cuda")


def test_dask_workers_are_assigned_gpus_round_robin(machine, monkeypatch):
    monkeypatch.setattr(devices, "get_local_rank", iter(range(6)).__next__)
    assert [devices.get_local_gpu().index for _ in range(6)] == [0, 1, 2, 3, 0, 1]


def test_scheduler_requires_gpu_only_on_workers(tmp_path, monkeypatch):
    from halfmode.lensing.simulation import simulator

    events = []

    def choose_login_node_renderer(config, device):
        events.append(device)
        return renderers.choose_renderer(config, "cpu")

    monkeypatch.setattr(simulator, "choose_renderer", choose_login_node_renderer)
    with ThreadPoolExecutor(1) as pool:

        def submit(function, item, pure):
            events.append("submitted")
            return pool.submit(function, item)

        client = SimpleNamespace(submit=submit, nthreads=lambda: {"worker": 1})
        assert len(lensing.simulate("zhang2022", 3, tmp_path / "a.h5", device="cuda", scheduler=client)) == 3
        assert events == ["cpu", "submitted", "cuda"]
        with pytest.raises(InputError, match="choose cpu, cuda or auto"):
            lensing.simulate("zhang2022", 3, tmp_path / "b.h5", device="gpu", scheduler=client)


def test_simulator_accepts_cuda_parameter_tensors():
    class MockCudaTensor(torch.Tensor):
        def __array__(self, *arguments, **options):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")

    simulator, images = lensing.Simulator("zhang2022"), []
    for tensor_type in (torch.Tensor, MockCudaTensor):
        torch.manual_seed(0)
        images.append(simulator(torch.tensor([[1.5], [2.5]]).as_subclass(tensor_type)))
    assert torch.equal(*images)


@pytest.mark.parametrize(("package", "name"), [(galaxies, "stand-in"), (lensing, "zhang2022-toy")])
def test_loading_model_preserves_torch_rng_state(monkeypatch, package, name):
    seeds, rng_state = [], torch.get_rng_state()
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    package.load_model(name)
    assert not seeds
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("backend", [torch.backends, torch.backends.cudnn, torch.backends.cuda.matmul])
def test_full_precision_overrides_tf32_and_restores_settings(backend):
    def get_precisions():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision

    default_precisions, backend.fp32_precision = get_precisions(), "tf32"
    try:
        with devices.set_full_precision(torch.device("cuda")):
            assert get_precisions() == ("ieee", "ieee")
        assert get_precisions() == ("tf32", "tf32")
    finally:
        backend.fp32_precision = "none"
    assert get_precisions() == default_precisions
