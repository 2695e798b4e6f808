// The one kernel. It folds operands into outputs, 16 bytes to a thread, with the arithmetic of src/reduce.
//
// `scripts/make-ptx` compiles it to fold.ptx. It is also C, as which the fake driver runs it. Narrow floats are converted
// in integer arithmetic, so their bits do not depend on the GPU.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#define OUT_OF_LINE static __device__ __noinline__
#define ROLLED _Pragma("unroll 1")
#else
#define INLINE static inline
#define OUT_OF_LINE static
#define ROLLED
#endif

// These are in the order of `DataType` and of `Op`.
enum { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, E4M3, E5M2, I16, U16 };
enum { SUM, PROD, MAX, MIN, AVG, BIT_AND, BIT_OR, BIT_XOR };

// What the word at `Job.side` does to a job. It is 0 or 1, for the half of a scratch area that is filled next, or FAILED.
enum { IGNORES_SIDE, FILLS_SIDE, READS_OTHER_SIDE, COPIES_SIDE };
enum { FAILED = 2 };

enum { MOST_OPERANDS = 32, PACKET = 16 };

// `Job` in job.rs has the same layout, and says what the fields mean.
typedef struct {
    u64 operands[MOST_OPERANDS];
    u64 outputs[MOST_OPERANDS];
    u8 merges[MOST_OPERANDS];
    u64 bytes;
    u64 factor;
    u64 constant;
    u64 side;
    u64 side_bytes;
    u32 side_use;
    u32 operand_count;
    u32 output_count;
    u32 type;
    u32 element_bits;
    u32 op;
    u32 divisor;
    u32 swaps;
} Job;

typedef struct __attribute__((aligned(PACKET))) {
    u64 low, high;
} Packet;

INLINE float as_float(u32 bits) {
    union { u32 bits; float value; } both = {bits};
    return both.value;
}

INLINE u32 float_bits(float value) {
    union { float value; u32 bits; } both = {value};
    return both.bits;
}

INLINE float power_of_two(int exponent) { return as_float((u32)(127 + exponent) << 23); }

INLINE u32 shift_to_nearest_even(u32 bits, int shift) {
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

// A float of one or two bytes. `top` is the largest magnitude that is a number, and `limit` the largest that a result has.
typedef struct {
    int bits, fraction, bias;
    u32 top, limit;
} Format;

INLINE float widen(u32 bits, Format format) {
    if (format.bias == 127) return as_float(bits << 16);
    u32 magnitude = bits & ((1u << (format.bits - 1)) - 1);
    int has_infinity = (format.top & ((1u << format.fraction) - 1)) == 0;
    u32 wide = (magnitude << (23 - format.fraction)) + ((u32)(127 - format.bias) << 23);
    if (magnitude < 1u << format.fraction) wide = float_bits((float)magnitude * power_of_two(1 - format.bias - format.fraction));
    if (has_infinity && magnitude == format.top) wide = 0x7f800000;
    if (magnitude > format.top) wide = 0x7fc00000;
    return as_float(wide | bits >> (format.bits - 1) << 31);
}

INLINE u32 narrow(float value, Format format) {
    if (value != value) return (1u << (format.bits - 1)) - 1;
    if (format.bias == 127) return shift_to_nearest_even(float_bits(value), 16);
    // A float this large has the format's smallest subnormal as its last place, so adding it rounds.
    float aligner = power_of_two(24 - format.bias - format.fraction);
    u32 magnitude = float_bits(value) & 0x7fffffff;
    u32 rounded = as_float(magnitude) < power_of_two(1 - format.bias)
        ? float_bits(as_float(magnitude) + aligner) - float_bits(aligner)
        : shift_to_nearest_even(magnitude - ((u32)(127 - format.bias) << 23), 23 - format.fraction);
    return (rounded < format.limit ? rounded : format.limit) | float_bits(value) >> 31 << (format.bits - 1);
}

// A NaN loses to a number, and -0 is below +0. `Extreme` in src/reduce/float.rs explains the comparisons.
INLINE u64 extreme(u64 left, u64 right, u32 op, int bits, u64 top, u64 limit) {
    u64 sign = 1ull << (bits - 1);
    u64 order = op == MAX ? sign : 0;
    int is_left_later = (left ^ order) > (right ^ order);
    u64 later = is_left_later ? left : right;
    u64 earlier = is_left_later ? right : left;
    u64 winner = (later ^ sign ^ order) <= top ? later : earlier;
    return (winner & ~sign) == top ? (winner & sign) | limit : winner;
}

INLINE u64 combine_narrow(u64 left, u64 right, u32 op, Format format) {
    u32 mask = (1u << format.bits) - 1;
    u64 result = 0;
    ROLLED for (int shift = 0; shift < 64; shift += format.bits) {
        u32 a = (u32)(left >> shift) & mask, b = (u32)(right >> shift) & mask;
        if (op == MAX || op == MIN) {
            result |= extreme(a, b, op, format.bits, format.top, format.limit) << shift;
        } else {
            float x = widen(a, format), y = widen(b, format);
            result |= (u64)narrow(op == PROD ? x * y : x + y, format) << shift;
        }
    }
    return result;
}

INLINE u64 combine_single(u32 left, u32 right, u32 op) {
    if (op == MAX || op == MIN) return extreme(left, right, op, 32, 0x7f800000, 0x7f800000);
    float value = op == PROD ? as_float(left) * as_float(right) : as_float(left) + as_float(right);
    return value != value ? 0x7fffffff : float_bits(value);
}

INLINE u64 combine_double(u64 left, u64 right, u32 op) {
    const u64 infinity = 0x7ffull << 52;
    if (op == MAX || op == MIN) return extreme(left, right, op, 64, infinity, infinity);
    union { u64 bits; double value; } a = {left}, b = {right};
    a.value = op == PROD ? a.value * b.value : a.value + b.value;
    return a.value != a.value ? ~0ull >> 1 : a.bits;
}

INLINE int is_signed(u32 type) { return type == I8 || type == I16 || type == I32 || type == I64; }

INLINE u64 combine_integers(u64 left, u64 right, u32 op, u32 type, int bits) {
    if (op == BIT_AND) return left & right;
    if (op == BIT_OR) return left | right;
    if (op == BIT_XOR) return left ^ right;
    u64 mask = ~0ull >> (64 - bits);
    u64 order = is_signed(type) ? 1ull << (bits - 1) : 0;
    u64 result = 0;
    ROLLED for (int shift = 0; shift < 64; shift += bits) {
        u64 a = left >> shift & mask, b = right >> shift & mask;
        u64 chosen = ((a ^ order) > (b ^ order)) == (op == MAX) ? a : b;
        result |= ((op == MAX || op == MIN ? chosen : op == PROD ? a * b : a + b) & mask) << shift;
    }
    return result;
}

// Combines the elements in two words. AVG adds.
OUT_OF_LINE u64 combine_words(u64 left, u64 right, u32 op, u32 type, int bits) {
    const Format half = {16, 10, 15, 0x7c00, 0x7c00}, bfloat = {16, 7, 127, 0x7f80, 0x7f80};
    const Format e4m3 = {8, 3, 7, 0x7e, 0x7e}, e5m2 = {8, 2, 15, 0x7c, 0x7b};
    if (type == F32) return combine_single(left, right, op) | combine_single(left >> 32, right >> 32, op) << 32;
    if (type == F64) return combine_double(left, right, op);
    if (type == F16) return combine_narrow(left, right, op, half);
    if (type == BF16) return combine_narrow(left, right, op, bfloat);
    if (type == E4M3) return combine_narrow(left, right, op, e4m3);
    if (type == E5M2) return combine_narrow(left, right, op, e5m2);
    return combine_integers(left, right, op, type, bits);
}

INLINE Packet combine(Packet left, Packet right, u32 op, const Job *job) {
    left.low = combine_words(left.low, right.low, op, job->type, job->element_bits);
    left.high = combine_words(left.high, right.high, op, job->type, job->element_bits);
    return left;
}

// Divides the integers in a word, toward zero.
OUT_OF_LINE u64 divide(u64 word, u32 divisor, u32 type, int bits) {
    u64 mask = ~0ull >> (64 - bits);
    u64 result = 0;
    ROLLED for (int shift = 0; shift < 64; shift += bits) {
        u64 value = word >> shift & mask;
        int is_negative = is_signed(type) && value >> (bits - 1);
        u64 quotient = (is_negative ? -value & mask : value) / divisor;
        result |= ((is_negative ? -quotient : quotient) & mask) << shift;
    }
    return result;
}

// The widest access, of four bytes or one, that suits a packet which is short or not aligned.
INLINE int step_for(u64 address, int len) { return (address | len) % 4 ? 1 : 4; }

OUT_OF_LINE u64 load_word(u64 address, int len) {
    int step = step_for(address, len);
    u64 word = 0;
    ROLLED for (int at = 0; at < len && at < 8; at += step) {
        word |= (u64)(step == 4 ? *(const u32 *)(address + at) : *(const u8 *)(address + at)) << 8 * at;
    }
    return word;
}

OUT_OF_LINE void store_word(u64 address, int len, u64 word) {
    int step = step_for(address, len);
    ROLLED for (int at = 0; at < len && at < 8; at += step) {
        if (step == 4) *(u32 *)(address + at) = (u32)(word >> 8 * at);
        else *(u8 *)(address + at) = (u8)(word >> 8 * at);
    }
}

INLINE Packet load(u64 address, int len) {
    if (len == PACKET && address % PACKET == 0) return *(const Packet *)address;
    Packet packet = {load_word(address, len), load_word(address + 8, len - 8)};
    return packet;
}

INLINE void store(u64 address, int len, Packet packet) {
    if (len == PACKET && address % PACKET == 0) {
        *(Packet *)address = packet;
    } else {
        store_word(address, len, packet.low);
        store_word(address + 8, len - 8, packet.high);
    }
}

// The subtrees that wait for their right siblings are named one by one, which keeps them in registers.
INLINE Packet fold_operands(const Job *job, u64 offset, int len) {
    const Packet factor = {job->factor, job->factor};
    Packet top = {job->constant, job->constant};
    Packet first = top, second = top, third = top, fourth = top, fifth = top;
    ROLLED for (u32 index = 0; index < job->operand_count; index++) {
        fifth = fourth, fourth = third, third = second, second = first, first = top;
        top = load(job->operands[index] + offset, len);
        if (job->factor) top = combine(top, factor, PROD, job);
        ROLLED for (int merge = 0; merge < job->merges[index]; merge++) {
            top = combine(first, top, job->op, job);
            first = second, second = third, third = fourth, fourth = fifth;
        }
    }
    if (job->divisor > 1) {
        top.low = divide(top.low, job->divisor, job->type, job->element_bits);
        top.high = divide(top.high, job->divisor, job->type, job->element_bits);
    }
    return top;
}

// A packet of every operand is read before that of any output is written, so an output may be an operand.
INLINE void run(const Job *job, u64 start, u64 stride) {
    if (job->side_use == COPIES_SIDE) {
        if (start == 0) *(u32 *)job->outputs[0] = *(const volatile u32 *)job->side;
        return;
    }
    u32 side = job->side_use == IGNORES_SIDE ? 0 : *(const u32 *)job->side;
    if (job->side_use == FILLS_SIDE && side == FAILED) return;
    u64 operand_shift = job->side_use == READS_OTHER_SIDE ? (side ^ 1) * job->side_bytes : 0;
    u64 output_shift = job->side_use == FILLS_SIDE ? side * job->side_bytes : 0;
    ROLLED for (u64 offset = start; offset < job->bytes; offset += stride) {
        int len = job->bytes - offset < PACKET ? (int)(job->bytes - offset) : PACKET;
        Packet result = {~0ull, ~0ull};
        if (side != FAILED) result = fold_operands(job, offset + operand_shift, len);
        if (job->swaps) store(job->outputs[1] + offset, len, load(job->operands[1] + offset, len));
        ROLLED for (u32 index = 0; index < job->output_count; index++) {
            store(job->outputs[index] + offset + output_shift, len, result);
        }
    }
}

#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__(512) fold(const Job job) {
    run(&job, ((u64)blockIdx.x * blockDim.x + threadIdx.x) * PACKET, (u64)gridDim.x * blockDim.x * PACKET);
}
#endif
