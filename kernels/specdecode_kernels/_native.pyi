import enum

class Format(enum.Enum):
    f32 = 0
    bf16 = 1
    f16 = 2
    int8 = 3
    fp8 = 4
    e8m0 = 5
    int4 = 6
    e2m1 = 7
    w8a8 = 8

class ActivationKind(enum.Enum):
    silu = 0
    sigmoid = 1
    gelu_tanh = 2
    clamped_swiglu = 3

class Groups:
    def __init__(self, size: int, scales: int, format: Format, zeros: int, /) -> None: ...

class Matrix:
    def __init__(
        self,
        data: int,
        format: Format,
        outputs: int,
        inputs: int,
        gated: bool,
        scales: int,
        bias: int,
        groups: Groups,
        /,
    ) -> None: ...

class Attention:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rotation: int,
        rotated: int,
        scale: float,
        latent: int,
        /,
    ) -> None: ...

class Delta:
    def __init__(self, *sizes_then_addresses: int) -> None: ...

class MatrixGroup:
    def __init__(self, members: list[Matrix], /) -> None: ...

class Norm:
    def __init__(self, weight: int, epsilon: float, /) -> None: ...

class AttentionLayer:
    def __init__(
        self,
        index: int,
        window: int,
        first: int,
        query_norm: Norm,
        key_norm: Norm,
        value_norm: Norm,
        sinks: int,
        queries_only: bool,
        key_scale: float,
        value_scale: float,
        /,
    ) -> None: ...

class DenseLayer:
    def __init__(
        self,
        attention_norm: Norm,
        mlp_norm: Norm,
        qkv: Matrix,
        output: Matrix,
        gate_and_up: Matrix,
        down: Matrix,
        attention: AttentionLayer,
        /,
    ) -> None: ...

class Stack:
    def __init__(self, layers: list[DenseLayer], /) -> None: ...

class Layout:
    def __init__(
        self,
        tokens: int,
        sequences: int,
        page_size: int,
        page_table_width: int,
        positions: int,
        slots: int,
        ancestors: int,
        query_offsets: int,
        tree_starts: int,
        page_table: int,
        position_limit: int,
        slot_limit: int,
        /,
    ) -> None: ...

class Ops:
    @property
    def panel_width(self) -> int: ...
    def pack(self, matrix: Matrix, rows: int, format: Format, bias: int, /) -> None: ...
    def delta_rule(self, delta: Delta, /, *sizes_then_addresses: int) -> None: ...
    def embed(self, matrix: Matrix, ids: int, count: int, out: int, /) -> None: ...
    def linear(
        self,
        matrix: Matrix,
        x: int,
        rows: int,
        norm: int,
        epsilon: float,
        residual: int,
        out: int,
        /,
    ) -> None: ...
    def grouped_linear(
        self,
        group: MatrixGroup,
        x: int,
        tokens: int,
        fan: int,
        members: int,
        row_per_pair: bool,
        weights: int,
        out: int,
        /,
    ) -> None: ...
    def route(
        self,
        logits: int,
        rows: int,
        experts: int,
        chosen: int,
        groups: int,
        kept_groups: int,
        sigmoid: bool,
        normalize: bool,
        scale: float,
        bias: int,
        ids: int,
        weights: int,
        /,
    ) -> None: ...
    def act_and_mul(
        self,
        gate: int,
        gate_stride: int,
        up: int,
        up_stride: int,
        rows: int,
        width: int,
        kind: ActivationKind,
        alpha: float,
        limit: float,
        out: int,
        /,
    ) -> None: ...
    def soft_cap(self, x: int, count: int, cap: float, out: int, /) -> None: ...
    def rms_norm(
        self, x: int, rows: int, width: int, norm: int, epsilon: float, out: int, /
    ) -> None: ...
    def attention(
        self,
        qkv: int,
        attention: Attention,
        layer: AttentionLayer,
        layout: Layout,
        cache: int,
        format: Format,
        slots: int,
        out: int,
        /,
    ) -> None: ...
    def layers(
        self,
        stack: Stack,
        begin: int,
        end: int,
        attention: Attention,
        layout: Layout,
        cache: int,
        format: Format,
        slots: int,
        layer_bytes: int,
        hidden: int,
        spare: int,
        /,
    ) -> None: ...
    def choose(
        self,
        logits: int,
        rows: int,
        vocab: int,
        ids: int,
        cutoffs: int,
        keys: int,
        count: int,
        sharpness: float,
        tokens: int,
        probabilities: int,
        /,
    ) -> None: ...

class NgramIndex:
    def __init__(self, capacity: int, min_window: int, max_window: int) -> None: ...
    def begin(self, owner: int) -> None: ...
    def extend(self, tokens: list[int]) -> None: ...
    def propose(
        self,
        corpus: NgramIndex | None,
        depth: int,
        nodes: int,
        min_breadth: int,
        max_breadth: int,
        min_probability: float,
    ) -> tuple[list[int], list[int], list[float]]: ...

def instruction_sets() -> list[tuple[str, Ops]]: ...
def set_thread_count(count: int, /) -> None: ...

class Trees:
    def __init__(
        self, tokens: int, parents: int, scores: int, count: int, size: int, /
    ) -> None: ...

class Accepted:
    def __init__(
        self,
        counts: int,
        tokens: int,
        rows: int,
        sources: int,
        destinations: int,
        count: int,
        width: int,
        /,
    ) -> None: ...

def grow_trees(
    best: Trees,
    frontier: int,
    width: int,
    tokens: int,
    shares: int,
    rows: int,
    fan: int,
    expanded: Trees,
    places: int,
    grown: Trees,
    next_frontier: int,
    /,
) -> None: ...
def advance_trees(trees: Trees, last: Accepted, rows: int, advanced: Trees, /) -> None: ...
def merge_trees(
    first: Trees, second: Trees, rows: int, trust: int, merged: Trees, claims: int, /
) -> None: ...
def prune_trees(trees: Trees, prices: int, reach: int, pruned: Trees, /) -> None: ...
def lay_out_trees(
    token_ids: int,
    positions: int,
    slots: int,
    ancestors: int,
    sources: int,
    query_offsets: int,
    kv_lengths: int,
    tree_starts: int,
    page_table: int,
    sequences: int,
    width: int,
    page_size: int,
    links: int,
    last: Accepted,
    trees: Trees,
    lag: int,
    /,
) -> None: ...
def accept_trees(
    trees: Trees,
    places: int,
    drawn: int,
    slots: int,
    rows: int,
    scratch: int,
    accepted: Accepted,
    /,
) -> None: ...
def compact_cache(
    cache: int, planes: int, slots: int, entry_bytes: int, accepted: Accepted, /
) -> None: ...
