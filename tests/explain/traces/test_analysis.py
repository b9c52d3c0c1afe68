import pytest
from pytest import approx

from mfu_meter.explain.traces import next_action, profile_of
from tests.explain.traces.handmade import (
    H100,
    analysis_of,
    annotation,
    event,
    kernel,
    launched,
    matmul,
    microseconds_by_kind,
    op,
    write,
)


def times(profile):
    names = ("total", "compute", "exposed_communication", "exposed_copy", "idle", "communication")
    return [1e6 * getattr(profile, f"{name}_seconds") for name in names]


@pytest.mark.parametrize("origin", [0, 1_682_725_898_082_228])
def test_compute_hides_communication_and_both_hide_copies(origin):
    events = [
        kernel("a", 0, 30),
        kernel("b", 20, 40),  # on another stream
        kernel("ncclDevKernel_Generic", 35, 60),
        kernel("Memcpy HtoD", 55, 67, category="gpu_memcpy"),
        kernel("Memset", 97, 100, category="gpu_memset"),
        kernel("ProfilerStep#1", 0, 500, category="gpu_user_annotation"),
        op("aten::add", -50, 900),
    ]
    profile = profile_of(write([{**each, "ts": origin + each["ts"]} for each in events]))
    assert times(profile) == approx([100, 40 + 3, 60 - 40, 67 - 60, 97 - 67, 60 - 35])
    assert profile.kernel_seconds == approx({"matmul": 0, "attention": 0, "optimizer": 0, "other": 53e-6})
    assert profile.has_device


def test_a_kernel_has_the_kind_of_the_outermost_op_around_its_launch_on_that_thread():
    events = [
        op("aten::linear", 0, 20),
        *launched("cast", 100, 101, at=1),
        op("aten::addmm", 5, 15),
        *launched("a", 110, 112, at=6, by="cuda_driver"),
        *launched("b", 120, 124, at=7, tid=200),
        op("aten::_scaled_dot_product_flash_attention", 30, 40),
        op("aten::bmm", 31, 35),
        *launched("c", 130, 138, at=32),
        annotation("Optimizer.step#Shampoo.step", 50, 60),
        op("aten::mm", 51, 55),
        *launched("gemm", 140, 156, at=52),
    ]
    assert microseconds_by_kind(events) == {"other": 1 + 4, "matmul": 2, "attention": 8, "optimizer": 16}


def test_forward_and_backward_in_an_optimizers_closure_are_not_the_optimizer():
    events = [
        annotation("Optimizer.step#AdamW.step", 0, 50),
        op("aten::mm", 1, 5),
        *launched("a", 100, 101, at=2),
        op("autograd::engine::evaluate_function: MulBackward0", 10, 20, tid=200),
        *launched("b", 110, 112, at=11, tid=200),
        *launched("c", 120, 124, at=30),
    ]
    assert microseconds_by_kind(events) == {"matmul": 1, "other": 2, "optimizer": 4}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64", "matmul"),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT256x192x64", "matmul"),
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "matmul"),
        ("triton_tem_fused_addmm_3", "matmul"),
        ("fmha_cutlassF_f16_aligned_64x64_rf_sm80(cutlass::gemm::GemmShape)", "attention"),
        ("triton_tem_fused_flex_attention_0", "attention"),
        ("multi_tensor_apply_kernel<FusedAdamMathFunctor<float>>", "optimizer"),
        ("triton_poi_fused__scaled_dot_product_flash_attention_convolution_1", "other"),
        ("fbgemm_gpu::permute_2D_lengths_kernel<int>", "other"),
        ("bmm_Bfloat16_E4m3E4m3_Fp32_t128x64x128_s6_et128x64_m128x64x32_sm100a", "matmul"),
        ("void deep_gemm::sm100_fp8_gemm_1d1d_impl<128u>(int*)", "matmul"),
        ("void marlin::Marlin<__half, 256>(int4 const*)", "matmul"),
        ("fused_moe_kernel", "matmul"),
        ("_grouped_mm_kernel", "matmul"),
        ("all_gather_matmul_kernel", "matmul"),
        ("SubTensorOpWithScalar1d", "other"),
        ("flash_fwd_mla_combine_kernel", "attention"),
        ("void softmax_kernel<flash::Allreduce<4>>(float*)", "other"),
        ("triton_poi_fused_all_gather_into_tensor_3", "other"),
        ("void deep_ep::layout::get_dispatch_layout<256>(long const*)", "other"),
        ("convert_to_half", "other"),
        ("fast_hadamard_transform_kernel", "other"),
    ],
)
def test_a_kernel_with_no_launch_or_from_a_graph_has_the_kind_of_its_name(name, kind):
    assert microseconds_by_kind([kernel(name, 0, 3), *launched(name, 5, 9, at=0)]) == {kind: 3 + 4}


@pytest.mark.parametrize(
    "name",
    [
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "void deep_ep::intranode::dispatch<8, 768>(int4*, float*)",
        "void deep_ep::internode_ll::combine<false, 7168>(void*)",
        "void vllm::cross_device_reduce_2stage<__nv_bfloat16, 8>(vllm::RankData*)",
        "void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<c10::BFloat16, 16, 8>(c10::BFloat16**)",
        "void (anonymous namespace)::multimem_one_shot_reduce_kernel<float, 16>(float*)",
        "c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int, unsigned long)",
        "c10d::nvshmem_extension::allToAllV_2d(void*, void*, long*)",
        "moeA2ADispatchKernel",
        "EpDispatchIntraNodeKernel",
    ],
)
def test_communication_is_known_whichever_library_runs_it(name):
    profile = analysis_of([kernel("gemm", 0, 3), kernel(name, 3, 10)]).profile
    assert (profile.exposed_communication_seconds, profile.verdict) == (approx(7e-6), "communication-bound")


def test_top_kernels_are_summed_by_name_with_the_op_that_launched_them():
    events = [op("aten::mul", 0, 9), *launched("short", 10, 14, at=1), *launched("short", 20, 24, at=3)]
    first, second = analysis_of([*events, kernel("long", 30, 37)]).top_kernels
    assert first == ("short", "other", 2, approx(8e-6), "aten::mul")
    assert second == ("long", "other", 1, approx(7e-6), None)


def test_on_a_cpu_each_op_has_its_self_time_and_gloo_is_communication():
    events = [
        op("aten::linear", 0, 100),
        op("aten::addmm", 10, 90),
        op("aten::copy_", 20, 30),
        op("autograd::engine::evaluate_function: HookBackward", 120, 200),  # it waits from 150
        annotation("gloo:all_reduce", 150, 260, tid=300),
        op("aten::add", 240, 300),
    ]
    profile = profile_of(write(events))
    assert times(profile) == approx([300, 100 + 30 + 60, 240 - 150, 0, 20, 110])
    assert microseconds_by_kind(events) == {"matmul": 80, "other": 20 + 30 + 60}
    assert not profile.has_device


def test_an_op_that_rounding_starts_inside_its_neighbour_is_not_its_child():
    events = [op("aten::mm", 0, 50.001), op("aten::relu", 50, 80)]
    assert microseconds_by_kind(events) == {"matmul": 50.001, "other": 30}


def test_ops_nested_deeper_than_pythons_stack_are_read():
    events = [op("aten::add", depth, 10_000 - depth) for depth in range(5_000)]
    assert microseconds_by_kind(events) == {"other": 10_000}


def test_steps_are_the_hosts_annotations_that_hold_work():
    steps = [annotation(f"ProfilerStep#{index}", 100 * index, 100 * index + 100) for index in range(3)]
    stopping = event("cuda_runtime", "cudaDeviceSynchronize", 210, 220, correlation=0)
    events = [op("aten::add", 10, 20), *launched("replayed", 150, 160, at=110), stopping]
    assert profile_of(write([*steps, *events])).steps == 2
    assert profile_of(write(events)).steps == 0


def test_a_trace_that_cannot_be_taken_at_face_value_has_a_note():
    assert "2 devices" in analysis_of([kernel("a", 0, 5), kernel("a", 0, 5, pid=1)]).notes[0]
    assert "ProfilerActivity.CUDA" in analysis_of([op("aten::mm", 0, 5)], **H100).notes[0]
    assert analysis_of([kernel("a", 0, 5)], **H100).notes == []


def gemm(start, end):
    return kernel("sm90_xmma_gemm_bf16_tilesize128x128x64", start, end)


SMALL_GAPS = [gemm(start, start + 20) for start in range(0, 1000, 100)]
LONG_GAP = [gemm(0, 1000), gemm(9000, 10_000)]
VERDICTS = {
    "healthy": ([gemm(0, 70), kernel("add", 70, 80), kernel("nccl", 0, 90), gemm(99, 100)], "compute", "fp8"),
    "elementwise": ([gemm(0, 40), kernel("add", 40, 100)], "memory", "torch.compile"),
    "decoding": ([kernel("Cijk_Alik_Bljk_MT32x32x256", 0, 100)], "memory", "larger batch"),
    "thin shapes": (matmul(100, 8, 4096, 4096), "memory", "larger batch"),
    "square shapes": (matmul(900, 4096, 4096, 4096), "compute", "fp8"),
    "fp32's narrow tiles": ([kernel("ampere_sgemm_128x32_nn", 0, 100)], "compute", "bf16"),
    "optimizer": ([gemm(0, 28), kernel("FusedAdam", 28, 100)], "memory", "fused=True"),
    "copies": ([gemm(0, 40), kernel("Memcpy", 40, 100, category="gpu_memcpy")], "memory", "pin_memory"),
    "collectives": ([gemm(0, 70), kernel("rccl_all_reduce", 0, 100)], "communication", "no_sync"),
    "launches": (SMALL_GAPS, "launch", "CUDA graphs"),
    "pauses": (LONG_GAP, "launch", "with_stack"),
    "loader": ([*LONG_GAP, annotation("enumerate(DataLoader)#_Iter", 500, 8000)], "launch", "num_workers"),
    "tiny ops on a CPU": ([op("aten::add", at, at + 4) for at in range(0, 100, 4)], "launch", "Python"),
    "large ops on a CPU": ([op("aten::add", at, at + 400) for at in (0, 400)], "memory", "torch.compile"),
}


@pytest.mark.parametrize(("events", "limit", "advice"), VERDICTS.values(), ids=VERDICTS)
def test_each_planted_fault_gets_its_verdict_and_an_action_that_fits(events, limit, advice):
    analysis = analysis_of(events)
    assert analysis.profile.verdict == f"{limit}-bound"
    assert advice in analysis.verdict.action


def test_the_evidence_gives_the_share_and_its_largest_part():
    evidence = analysis_of(VERDICTS["loader"][0]).verdict.evidence
    assert "80%" in evidence and "70% in the DataLoader" in evidence  # of 10,000: 8,000 and 7,000


def test_a_cpu_is_not_told_to_use_cuda_graphs():
    assert "CUDA" in next_action("launch-bound")
    assert "CUDA" not in next_action("launch-bound", has_device=False)
