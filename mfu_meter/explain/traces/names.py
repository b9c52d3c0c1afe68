"""What the name of an op or a kernel says about its work."""

import re
from functools import lru_cache

MATMUL, ATTENTION, OPTIMIZER, OTHER = COMPUTE_KINDS = ("matmul", "attention", "optimizer", "other")
COMMUNICATION, COPY = "communication", "copy"

# Not `linear`, `matmul` or `scaled_dot_product_attention`: they also enclose casts, copies and softmaxes.
_MATMUL_OP = re.compile(
    r"aten::(_?(add|badd|addb|b|int_|scaled_|grouped_|scaled_grouped_)?mm(_activation|_v2)?_?|(add)?mv_?|dot"
    r"|_?convolution(_backward)?|(cudnn|miopen|mkldnn)_convolution\w*)"
    r"|(mkldnn|mkl|onednn)::_?(mkl_|q)?(linear|conv)\w*"
)
_ATTENTION_OP = re.compile(
    r"aten::_(scaled_dot_product_)?(flash|efficient|cudnn|fused)_attention\w*|flash_attn\w*::\w+"
)
_COMMUNICATION_OP = re.compile(r"(gloo|mpi|ucc):|_?c10d(_functional)?::|record_param_comms")
_COMPILED_GRAPH = re.compile(r"## Call CompiledFxGraph|graph_\d+_cpp_|cpp_fused")

# Inductor names a pointwise or reduction kernel after the ops around it, which may include a matmul.
_POINTWISE_KERNEL = re.compile(r"triton_(poi|red|per)_")
# The libraries that only communicate, and the operations' own names. It is held against a kernel's name without
# its template arguments, in which a reduction within one block may be called an all-reduce too.
_COMMUNICATION_KERNEL = re.compile(
    r"nccl|rccl|mscclpp|oneccl|nvshmem|rocshmem|symmetric_memory|multimem_|userbuffers|quickreduce"
    r"|(deep_ep|hybrid_ep|pplx)\w*::(?!layout)|(intra|inter)node|cross_device_reduce"
    r"|all_?reduce|all_?gather|reduce_?scatter|all_?(to_?|2)all|a2a(dispatch|combine)"
)
# The first that matches is taken: attention kernels are built from GEMM templates, and say so.
# `fbgemm` is a library of embedding and quantizing kernels, and a Hadamard transform is no optimizer.
_KERNELS = (
    (ATTENTION, re.compile(r"flash_?(fwd|bwd)|fmha|attn|attention|sdpa|\bbwd_kernel_(dk_dv|dq|fuse)")),
    (OPTIMIZER, re.compile(r"(?<!h)adam|fusedsgd|fusedoptimizer|lambstage")),
    (
        MATMUL,
        re.compile(
            r"(?<!fb)gemm|gemv|matmul|xmma|nvjet|cijk_|splitkreduce|triton_tem_|wvsplitk"
            r"|(\b|_)(b|addb?|baddb|scaled_|grouped_|scaled_grouped_|int_)mm(\b|_)|triton_mm|wgmma|marlin(?!_repack)"
            r"|machete(?!::prepack)|fused_moe_kernel|f8f8bf16"
            r"|conv(olve|olution|[123]d|_|fwd|bwd)|fprop|dgrad|wgrad|winograd|scudnn"
        ),
    ),
)
_TF32_KERNEL = re.compile(r"tf32|xf32|tensorop|_S_MX_")
# Products with a vector, attention over a cache, and a convolution's changes of layout.
_READING_KERNEL = re.compile(r"gemv|wvsplitk|decod|paged_attention|splitkv|_transpose_|nchwtonhwc|nhwctonchw")
# Matmuls on tensor cores get tiles of 64 to 256 a side, unless a matrix has fewer rows, as in decoding.
_TILED_KERNEL = re.compile(r"xmma_gemm_(?!f32f32_f32f32)|tensorop|16816gemm|nvjet|cijk_|matmul")
_TILE = re.compile(r"(\d{1,4})x(\d{1,4})")  # rows and columns, as in `tilesize128x64x32` or `MT32x32x256`
_THIN_TILE = 32
_CACHED_NAMES = 4096  # well over the distinct names of one model's ops or kernels


@lru_cache(_CACHED_NAMES)
def kind_of_op(name: str) -> str:
    if _COMMUNICATION_OP.match(name):
        return COMMUNICATION
    if _ATTENTION_OP.fullmatch(name):
        return ATTENTION
    return MATMUL if _MATMUL_OP.fullmatch(name) else OTHER


@lru_cache(_CACHED_NAMES)
def kind_of_kernel(name: str) -> str:
    name = name.lower()
    if _POINTWISE_KERNEL.match(name):
        return OTHER
    kind = next((kind for kind, pattern in _KERNELS if pattern.search(name)), OTHER)
    # A matmul with a collective fused in hides that behind its own work.
    is_collective = kind != MATMUL and _COMMUNICATION_KERNEL.search(name.partition("<")[0])
    return COMMUNICATION if is_collective else kind


def is_compiled_graph(name: str) -> bool:
    return _COMPILED_GRAPH.match(name) is not None


def is_wrapper(op: str) -> bool:
    """Whether the op only calls other code, as autograd's nodes and hooks do."""
    return not is_compiled_graph(op) and ("::" not in op or op.startswith(("autograd::", "torch::")))


def is_tf32(kernel: str) -> bool:
    """Of a kernel with fp32 inputs."""
    return _TF32_KERNEL.search(kernel) is not None


@lru_cache(_CACHED_NAMES)
def is_memory_bound(kernel: str) -> bool:
    """For a matmul or attention kernel whose shapes are unknown: whether its name says that it mostly reads."""
    kernel = kernel.lower()
    if _READING_KERNEL.search(kernel):
        return True
    tile = _TILE.search(kernel) if _TILED_KERNEL.search(kernel) else None
    return tile is not None and min(map(int, tile.groups())) <= _THIN_TILE


def short_name(kernel: str) -> str:
    """Without the return type, the parameters and torch's namespaces, which would fill a line."""
    name = re.sub(r"^void |\(anonymous namespace\)::|\b(at::native|at|c10|std|binary_internal)::", "", kernel)
    return re.sub(r"(?<=[\w>])\([^()]*\)$", "", name) or kernel
