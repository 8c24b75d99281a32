// One call of a C operator: unpack the arguments, run the meta function, provide the results, run the kernel.
//
// Errors are torch's own C++ exceptions. They unwind through this file, and `release` frees what the call holds.
#include "interface.h"

typedef long long i64;
typedef unsigned long long u64;
#define FG_OUTLINE static __attribute__((noinline, unused))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define GRAIN 32768  // elements that are worth a thread, as in ATen

#include "iterator.h"
#include "parallel.h"

int snprintf(char *text, __SIZE_TYPE__ size, const char *format, ...);
int vsnprintf(char *text, __SIZE_TYPE__ size, const char *format, __builtin_va_list arguments);

// torch.

// The starts of c10::IValue, torch::jit::Stack and torch::CppFunction, and the whole of c10::IntArrayRef.
typedef struct { void *payload; unsigned tag; } cpp_value;
typedef struct { cpp_value *begin, *end; } cpp_stack;
typedef void (*cpp_kernel)(void *functor, const void *op, u64 keys, cpp_stack *stack);
typedef struct { u64 key; void *functor; cpp_kernel boxed; char room[488]; } cpp_function;
typedef struct { const i64 *items; u64 length; } cpp_array;

// In the order of NATIVE_FUNCTIONS in torch_private. A tensor's handle is the address of an at::Tensor.
typedef struct {
    int (*is_defined)(void *, _Bool *), (*rank)(void *, i64 *), (*dtype)(void *, int *), (*device)(void *, int *);
    int (*device_index)(void *, int *);
    int (*sizes)(void *, const i64 **), (*strides)(void *, const i64 **), (*is_contiguous)(void *, _Bool *);
    int (*readable_data)(void *, void **), (*writable_data)(void *, void **);
    int (*empty)(i64, const i64 *, const i64 *, int dtype, int device, int index, void **);
    int (*copy)(void *to, void *from, int), (*share)(void *, void **), (*drop)(void *), (*drop_optional)(void *);
    int (*new_list)(u64, void **), (*append)(void *, i64), (*drop_list)(void *);
    int (*length)(void *, i64 *), (*item)(void *, u64, i64 *);
    int (*dispatch)(const char *, const char *, u64 *), (*thread_count)(unsigned *);
    void (*check)(_Bool, const char *function, const char *file, unsigned line, const char *message);
    void (*bump_version)(void *), (*forbid_internal_overlap)(void *), (*forbid_partial_overlap)(void *, void *);
    int (*overlap)(void *, void *);
    _Bool (*resize)(void *, cpp_array);
    _Bool (*requires_grad)(void *implementation);
    void *(*tangent)(void *implementation, u64 level, void *);
    cpp_function (*strict_fallback)(void), (*lax_fallback)(void);
    void (*implement)(void *library, const char *name, cpp_function *, int verify), (*drop_function)(cpp_function *);
} torch_functions;

enum { NO_OVERLAP = 2, TENSOR_TAG = 1 };  // of at::MemOverlapStatus and c10::IValue::Tag

static torch_functions torch;
static const fg_runtime *openmp;
static int dtype_codes[FG_any], cpu_code;
static const char *const DTYPE_NAMES[] = {
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"};

void fg_start(const torch_functions *functions, const fg_runtime *threads, const int *dtypes, int cpu) {
    torch = *functions, openmp = threads, cpu_code = cpu;
    for (int dtype = 0; dtype < FG_any; dtype++) dtype_codes[dtype] = dtypes[dtype];
}

// For an operator with no derivative, torch has two Autograd kernels. The default only warns, and drops the gradient.
// The strict one raises, but adds a sixth to a small call. So the strict one runs only if something is differentiated.
static cpp_kernel strict_kernel, lax_kernel;

static void choose_fallback(void *functor, const void *op, u64 keys, cpp_stack *stack) {
    _Bool differentiated = 0;
    for (cpp_value *value = stack->begin; value < stack->end && !differentiated; value++) {
        if (value->tag != TENSOR_TAG) continue;
        torch.is_defined(torch.tangent(value->payload, 0, value), &differentiated);
        differentiated |= torch.requires_grad(value->payload);
    }
    (differentiated ? strict_kernel : lax_kernel)(functor, op, keys, stack);
}

void fg_forbid_derivatives(void *library, const char *name) {
    cpp_function strict = torch.strict_fallback(), lax = torch.lax_fallback();
    // If torch's structure is not as we think, the strict kernel serves alone.
    if (!strict.functor && !lax.functor && strict.boxed && lax.boxed && strict.boxed != lax.boxed) {
        strict_kernel = strict.boxed, lax_kernel = lax.boxed;
        strict.boxed = choose_fallback;
    }
    torch.implement(library, name, &strict, 0);
    torch.drop_function(&strict);
    torch.drop_function(&lax);
}

// A call.

// The letters of `kinds`. An UPDATED tensor is an input too, and an OUT one is not.
enum { INPUT = 'T', OPTIONAL = '?', UPDATED = 'U', OUT = 'O', LIST = 'L', BOOLEAN = 'b' };

typedef struct { int declared, rank; fg_dtype dtype; i64 sizes[FG_MAX_RANK], strides[FG_MAX_RANK]; } plan;

typedef struct {
    fg_call call;
    const fg_operator *op;
    const u64 *stack;
    int unpacked, on_gpu, device, index, is_computing, failed, pointwise, temporaries;
    fg_dtype computed;
    void *owned[2 * FG_MAX_ARGUMENTS + FG_MAX_RESULTS];
    plan plans[FG_MAX_RESULTS];
    char message[512];
} state;

static void release(state *s) {
    while (s->temporaries) torch.drop(s->owned[--s->temporaries]);
    for (int i = 0, kind; (kind = s->op->kinds[i]); i++) {
        void *value = (void *)s->stack[i];
        if (kind == INPUT || kind == UPDATED || kind == OUT) torch.drop(value);
        if (kind == OPTIONAL && value) torch.drop(*(void **)value), torch.drop_optional(value);
        if (kind == LIST) torch.drop_list(value);
        if (kind == LIST && i < s->unpacked) free(s->call.args[i].list.items);
    }
}

// Any thread may call this. The first message wins, and is raised when the author's function has returned.
static void fail(const fg_call *call, const char *format, ...) {
    state *s = (state *)call;
    if (__atomic_exchange_n(&s->failed, 1, __ATOMIC_RELAXED)) return;
    int start = snprintf(s->message, sizeof s->message / 2, "%.200s: ", s->op->name);
    __builtin_va_list arguments;
    __builtin_va_start(arguments, format);
    vsnprintf(s->message + start, sizeof s->message - start, format, arguments);
    __builtin_va_end(arguments);
}

FG_OUTLINE void raise_failure(state *s) {
    if (s->failed) torch.check(0, s->op->name, s->op->file, s->op->line, s->message);
}

#define REQUIRE(condition, ...) ((condition) ? (void)0 : (fail(&s->call, __VA_ARGS__), raise_failure(s)))

static fg_tensor *input(state *s, int i) {
    int kind = s->op->kinds[i];
    fg_tensor *tensor = &s->call.args[i].tensor;
    return (kind == INPUT || kind == UPDATED || kind == OPTIONAL) && tensor->handle ? tensor : 0;
}

#define EACH_INPUT(tensor) \
    for (int i = 0; i < s->unpacked; i++) \
        for (fg_tensor *tensor = input(s, i); tensor; tensor = 0)

FG_OUTLINE void describe(state *s, fg_tensor *tensor, void *handle) {
    i64 rank;
    int code;
    int error = torch.rank(handle, &rank) | torch.dtype(handle, &code);
    error |= torch.sizes(handle, &tensor->sizes) | torch.strides(handle, &tensor->strides);
    REQUIRE(!error && rank <= FG_MAX_RANK, "a tensor must be strided, with at most %d dimensions", FG_MAX_RANK);
    tensor->handle = handle, tensor->data = 0, tensor->rank = rank, tensor->numel = 1;
    while (rank--) tensor->numel *= tensor->sizes[rank];
    for (tensor->dtype = FG_f64; dtype_codes[tensor->dtype] != code; tensor->dtype--) {
        REQUIRE(tensor->dtype, "C operators take bool, uint8, the signed integers and the floats of 16 bits or more");
    }
}

FG_OUTLINE void find_data(state *s, fg_tensor *tensor, int written) {
    int error = (written ? torch.writable_data : torch.readable_data)(tensor->handle, &tensor->data);
    REQUIRE(!error && (tensor->data || !tensor->numel), "a tensor has no memory");
}

// One tensor on a GPU is enough for the dispatcher to choose the CUDA kernel.
FG_OUTLINE void check_devices(state *s) {
    for (int i = 0, first = -1, kind, device, index; (kind = s->op->kinds[i]); i++) {
        void *handle = s->call.args[i].tensor.handle;
        if (!(kind == INPUT || kind == OPTIONAL || kind == UPDATED || kind == OUT) || !handle) continue;
        torch.device(handle, &device), torch.device_index(handle, &index);
        if (first < 0) first = i, s->device = device, s->index = index;
        REQUIRE(device == s->device && index == s->index,
                "its tensors must be on one GPU, but arguments %d and %d are on different devices", first, i);
    }
}

static void unpack(state *s) {
    for (int i = 0, kind; (kind = s->op->kinds[i]); i++) {
        fg_argument *argument = &s->call.args[i];
        void *value = (void *)s->stack[i];
        argument->integer = kind == BOOLEAN ? s->stack[i] & 1 : s->stack[i];
        if (kind == LIST) {
            torch.length(value, &argument->list.length);
            argument->list.items = calloc(argument->list.length + 1, sizeof(i64));
            REQUIRE(argument->list.items, "out of memory");
            for (i64 k = 0; k < argument->list.length; k++) torch.item(value, k, &argument->list.items[k]);
        } else if (kind == INPUT || kind == OPTIONAL || kind == UPDATED || kind == OUT) {
            _Bool defined = 0;
            if (kind == OPTIONAL && value) value = *(void **)value;
            if (value) torch.is_defined(value, &defined);
            REQUIRE(defined || kind == OPTIONAL, "argument %d must be a tensor, not None", i);
            if (defined) describe(s, &argument->tensor, value), torch.device(value, &s->device);
            else argument->tensor = (fg_tensor){0};
        }
        s->unpacked = i + 1;
    }
    if (s->on_gpu) check_devices(s);
}

// Shapes and dtypes.

static int category(fg_dtype dtype) { return (dtype > FG_bool) + (dtype > FG_i64); }

static fg_dtype wider(fg_dtype a, fg_dtype b) {
    fg_dtype low = MIN(a, b), high = a + b - low;
    return low == FG_u8 && high == FG_i8 ? FG_i16 : low == FG_f16 && high == FG_bf16 ? FG_f32 : high;
}

// Tensors with no dimensions count only if they are of a higher category than the others.
static fg_dtype promote(fg_call *call) {
    state *s = (state *)call;
    fg_dtype widest[2] = {FG_bool, FG_bool};
    EACH_INPUT(tensor) widest[tensor->rank > 0] = wider(widest[tensor->rank > 0], tensor->dtype);
    return widest[category(widest[0]) <= category(widest[1])];
}

// With no `order` the layout is contiguous.
FG_OUTLINE void lay_out(plan *p, fg_dtype dtype, int rank, const i64 *sizes, const int *order) {
    p->declared = 1, p->dtype = dtype, p->rank = rank;
    for (i64 stride = 1; rank--;) {
        int dim = order ? order[rank] : rank;
        p->sizes[dim] = sizes[dim], p->strides[dim] = stride;
        stride *= sizes[dim] ? sizes[dim] : 1;
    }
}

FG_OUTLINE int has_shape(const fg_tensor *tensor, int rank, const i64 *sizes) {
    if (tensor->rank != rank) return 0;
    while (rank && tensor->sizes[rank - 1] == sizes[rank - 1]) rank--;
    return !rank;
}

static void declare_result(fg_call *call, int index, fg_dtype dtype, int rank, const i64 *sizes) {
    state *s = (state *)call;
    int valid = (unsigned)index < s->op->result_count && (unsigned)dtype < FG_any && (unsigned)rank <= FG_MAX_RANK;
    for (int dim = 0; valid && dim < rank; dim++) valid = sizes[dim] >= 0;
    REQUIRE(valid, "the meta function gave result %d an impossible index, dtype or shape", index);
    lay_out(&s->plans[index], dtype, rank, sizes, 0);
    s->pointwise = 0;
}

static void broadcast(fg_call *call, fg_dtype inputs, fg_dtype result) {
    state *s = (state *)call;
    REQUIRE(s->op->result_count == 1 && (unsigned)inputs <= FG_any && (unsigned)result < FG_any,
            "fg_broadcast needs two dtypes, and an operator with one result");
    i64 sizes[FG_MAX_RANK];
    int rank = 0, order[FG_MAX_RANK], ordered = 0;
    EACH_INPUT(tensor) while (rank < tensor->rank) sizes[rank++] = 1;
    EACH_INPUT(tensor) for (int dim = rank - tensor->rank, input_dim = 0; dim < rank; dim++, input_dim++) {
        i64 size = tensor->sizes[input_dim];
        if (sizes[dim] == 1) sizes[dim] = size;
        REQUIRE(size == 1 || size == sizes[dim], "the sizes %lld and %lld do not broadcast, in dimension %d",
                sizes[dim], size, dim);
    }
    EACH_INPUT(tensor) if (!ordered && has_shape(tensor, rank, sizes)) {
        ordered = 1;
        for (int dim = 0; dim < rank; dim++) ordered &= sizes[dim] <= 1 || tensor->strides[dim];
        if (ordered) order_dimensions(tensor, order);
    }
    lay_out(s->plans, result, rank, sizes, ordered ? order : 0);
    s->pointwise = 1, s->computed = inputs;
}

// Memory.

static int has_memory(const state *s) { return s->on_gpu || s->device == cpu_code; }  // meta tensors have none

FG_OUTLINE void allocate(state *s, fg_tensor *tensor, const plan *p) {
    void *handle;
    int error = torch.empty(p->rank, p->sizes, p->strides, dtype_codes[p->dtype], s->device, s->index, &handle);
    REQUIRE(!error, "out of memory");
    describe(s, tensor, s->owned[s->temporaries++] = handle);
    if (has_memory(s)) find_data(s, tensor, 1);
}

FG_OUTLINE void copy_as_planned(state *s, fg_tensor *tensor, const plan *p) {
    void *original = tensor->handle;
    allocate(s, tensor, p);
    REQUIRE(!torch.copy(tensor->handle, original, 0), "an input could not be copied");
}

FG_OUTLINE void replace_by_copy(state *s, fg_tensor *tensor, fg_dtype dtype, const int *order) {
    plan p;
    lay_out(&p, dtype, tensor->rank, tensor->sizes, order);
    copy_as_planned(s, tensor, &p);
}

FG_OUTLINE int has_layout(const fg_tensor *tensor, const plan *p) {
    int same = has_shape(tensor, p->rank, p->sizes);
    for (int k = 0; same && k < p->rank; k++) same = p->sizes[k] <= 1 || tensor->strides[k] == p->strides[k];
    return same;
}

// Without the strided iterator, a pointwise kernel is given all of its tensors in one layout, which has no gaps.
static int is_iterated(const state *s) { return s->op->loops && !s->on_gpu; }

FG_OUTLINE void align_inputs(state *s) {
    plan p = s->plans[0];
    EACH_INPUT(tensor) {
        p.dtype = s->computed == FG_any ? tensor->dtype : s->computed;
        if (tensor->dtype != p.dtype || !has_layout(tensor, &p)) copy_as_planned(s, tensor, &p);
    }
}

static int is_contiguous(const fg_tensor *tensor) {
    _Bool answer = 0;
    torch.is_contiguous(tensor->handle, &answer);
    return answer;
}

static void make_contiguous(fg_call *call, int index) {
    state *s = (state *)call;
    fg_tensor *tensor = (unsigned)index < s->unpacked ? input(s, index) : 0;
    REQUIRE(tensor, "fg_contiguous was given argument %d, which is no input tensor", index);
    REQUIRE(s->op->kinds[index] != UPDATED, "fg_contiguous would lose the writes to argument %d", index);
    if (!is_contiguous(tensor)) replace_by_copy(s, tensor, tensor->dtype, 0);
}

FG_OUTLINE u64 new_list(state *s, const i64 *items, int length) {
    void *list;
    REQUIRE(!torch.new_list(length, &list), "out of memory");
    for (int i = 0; i < length; i++) torch.append(list, items[i]);
    return (u64)list;
}

static void resize(state *s, fg_tensor *out, const plan *p) {
    torch.resize(out->handle, (cpp_array){p->sizes, p->rank});
    u64 stack[] = {0, new_list(s, p->sizes, p->rank), new_list(s, p->strides, p->rank), 0};
    REQUIRE(!torch.share(out->handle, (void **)stack) && !torch.dispatch("aten::as_strided_", "", stack),
            "`out` could not be resized");
    torch.drop((void *)stack[0]);
    describe(s, out, out->handle);
}

// Checks the argument that a result is written to. Tells whether the kernel may write straight into it.
static int prepare_home(state *s, fg_tensor *home, const plan *p) {
    REQUIRE(category(p->dtype) <= category(home->dtype),
            "a result of dtype %s cannot be written to a tensor of dtype %s",
            DTYPE_NAMES[p->dtype], DTYPE_NAMES[home->dtype]);
    if (!has_shape(home, p->rank, p->sizes)) {
        EACH_INPUT(tensor) {
            REQUIRE(*(void **)tensor->handle != *(void **)home->handle,
                    "the result does not have the shape of the input that it would overwrite");
        }
        resize(s, home, p);
    }
    torch.forbid_internal_overlap(home->handle);
    int direct = home->dtype == p->dtype && (is_iterated(s) || has_layout(home, p));
    EACH_INPUT(tensor) {
        if (s->pointwise) torch.forbid_partial_overlap(home->handle, tensor->handle);
        else direct &= torch.overlap(home->handle, tensor->handle) == NO_OVERLAP;
    }
    return direct;
}

// Threads.

typedef struct { state *s; i64 count; fg_range task; const iterator *it; } job;

static void run_share(void *shared, int thread, int threads) {
    const job *j = shared;
    i64 share = threads == 1 ? j->count : (j->count + threads - 1) / threads;
    if (j->it) share = (share + 63) & -64;  // so that threads do not write to the same cache lines
    i64 begin = share * thread, end = MIN(begin + share, j->count);
    if (begin >= end) return;
    if (j->it) walk(j->it, begin, end, &j->s->failed);
    else j->task(&j->s->call, begin, end);
}

FG_OUTLINE void run_job(job j, i64 elements) {
    unsigned threads = 1;
    if (elements > GRAIN) torch.thread_count(&threads);
    fg_parallel(openmp, MIN(threads, (elements + GRAIN - 1) / GRAIN), run_share, &j);
}

static void split(const fg_call *call, i64 count, i64 cost, fg_range task) {
    run_job((job){(state *)call, count, task, 0}, count * cost);
}

FG_OUTLINE void iterate(state *s) {
    iterator it;
    const fg_tensor *tensors[MAX_OPERANDS];
    tensors[0] = s->call.results;
    it.call = &s->call, it.loop = s->op->loops[s->computed], it.operands = 1;
    EACH_INPUT(tensor) {
        if (s->computed != FG_any && tensor->dtype != s->computed) {
            int order[FG_MAX_RANK];
            order_dimensions(tensor, order);
            replace_by_copy(s, tensor, s->computed, order);
        }
        tensors[it.operands++] = tensor;
    }
    arrange(&it, tensors);
    run_job((job){s, tensors[0]->numel, 0, &it}, tensors[0]->numel);
}

// GPUs.

static void launch(fg_call *call, const char *site, fg_grid grid, int count, const fg_value *values) {
    state *s = (state *)call;
    REQUIRE(s->on_gpu && s->is_computing, "FG_LAUNCH belongs in the function that is given as `.cuda`");
    REQUIRE(count <= FG_MAX_ARGUMENTS, "FG_LAUNCH takes at most %d arguments for a kernel", FG_MAX_ARGUMENTS);
    struct { i64 index; fg_grid grid; i64 values[FG_MAX_ARGUMENTS]; } words = {s->index, grid};
    char kinds[FG_MAX_ARGUMENTS + 1] = {0};
    for (int k = 0; k < count; k++) kinds[k] = 'a' + values[k].kind, words.values[k] = values[k].integer;
    const char *problem = "a kernel's launch was interrupted";
    s->op->launch(site, kinds, &words.index, &problem);
    if (problem) torch.check(0, s->op->name, s->op->file, s->op->line, problem);
}

// The stages.

static void infer(state *s) {
    const fg_operator *op = s->op;
    for (int r = 0; r < op->result_count; r++) s->plans[r].declared = 0;
    if (op->meta) {
        op->meta(&s->call);
    } else if (op->loops || op->pointwise) {
        fg_dtype common = promote(&s->call);
        broadcast(&s->call, common, common);
    }
    raise_failure(s);
    int on_cpu = !s->on_gpu && s->device == cpu_code;
    REQUIRE(!on_cpu || op->loops || op->kernel, "it has only a CUDA kernel, but its tensors are on the CPU");
    if (!op->loops) return;
    REQUIRE(s->pointwise, "the meta function of an operator with `.loops` must call fg_broadcast");
    if (op->cuda && !on_cpu) return;
    REQUIRE(op->loops[s->computed], "there is no loop for %s", s->computed < FG_any ? DTYPE_NAMES[s->computed] : "any");
}

// Sets `finals` to the tensor in which each result ends up.
static void provide_results(state *s, void **finals) {
    for (int r = 0; r < s->op->result_count; r++) {
        const plan *p = &s->plans[r];
        fg_tensor *home = s->op->homes[r] < 0 ? 0 : &s->call.args[s->op->homes[r]].tensor;
        REQUIRE(home || p->declared, "the meta function did not declare result %d", r);
        if (home && (!p->declared || prepare_home(s, home, p))) s->call.results[r] = *home;
        else allocate(s, &s->call.results[r], p);
        finals[r] = (home ? home : &s->call.results[r])->handle;
    }
}

static void compute(state *s, void **finals) {
    const fg_operator *op = s->op;
    fg_tensor *results = s->call.results;
    // Only now is memory where it stays: resizing `out`, or first writing to it, may move what an input shares.
    for (int i = 0; i < s->unpacked; i++) {
        if (op->kinds[i] != UPDATED && op->kinds[i] != OUT) continue;
        torch.bump_version(s->call.args[i].tensor.handle);
        find_data(s, &s->call.args[i].tensor, 1);
    }
    EACH_INPUT(tensor) find_data(s, tensor, 0);
    for (int r = 0; r < op->result_count; r++) {
        if (!results[r].data) find_data(s, &results[r], 1);
    }
    s->is_computing = 1;
    if (s->pointwise && !is_iterated(s)) align_inputs(s);
    if (is_iterated(s)) iterate(s);
    else (s->on_gpu ? op->cuda : op->kernel)(&s->call);
    raise_failure(s);
    for (int r = 0; r < op->result_count; r++) {
        REQUIRE(finals[r] == results[r].handle || !torch.copy(finals[r], results[r].handle, 0), "a copy failed");
    }
}

static void *hand_over(state *s, void *handle) {
    for (int k = 0; k < s->temporaries; k++) {
        if (s->owned[k] != handle) continue;
        s->owned[k] = s->owned[--s->temporaries];
        return handle;
    }
    torch.share(handle, &handle);
    return handle;
}

void fg_run(const fg_operator *op, u64 *stack, int on_gpu) {
    static const fg_services services = {promote, broadcast, declare_result, make_contiguous, split, launch, fail};
    void *finals[FG_MAX_RESULTS];
    int returned = op->returns_results ? op->result_count : 0;
    {
        state s __attribute__((cleanup(release)));
        s.call.services = &services, s.op = op, s.stack = stack, s.on_gpu = on_gpu, s.device = cpu_code, s.index = -1;
        s.unpacked = s.is_computing = s.failed = s.pointwise = s.temporaries = 0;
        unpack(&s);
        infer(&s);
        provide_results(&s, finals);
        if (has_memory(&s)) compute(&s, finals);
        for (int r = 0; r < returned; r++) finals[r] = hand_over(&s, finals[r]);
    }
    for (int r = 0; r < returned; r++) stack[r] = (u64)finals[r];
}
