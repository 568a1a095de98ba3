// The engine's passes, for a device: one block for each chunk. device.rs puts STATES, MEASURES and `apply` before it.
// It includes nothing, so that it needs no toolkit.

#define THREADS 256
#define SINGLE 0
#define HALF 1

struct Job {
  char *weight;
  const char *gradient;
  char *working;
  float *state[3];
  int weight_type, gradient_type, working_type, unused;
  float constants[16];
};

struct Chunk {
  long long job, start, len;
};

template <typename T, int N> struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

__device__ inline float widen(unsigned short bits, int type) {
  if (type != HALF) {
    return __uint_as_float((unsigned)bits << 16);
  }
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  return half_to_float(bits);
#endif
}

// To the nearest, and from a tie to the even.
__device__ inline unsigned short narrow(float value, int type) {
  if (type != HALF) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
#ifdef __CUDA_ARCH__
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  return float_to_half(value);
#endif
}

template <int N> __device__ inline Pack<float, N> load(const char *values, int type, long long at) {
  if (type == SINGLE) {
    return *(const Pack<float, N> *)(values + 4 * at);
  }
  const Pack<unsigned short, N> bits = *(const Pack<unsigned short, N> *)(values + 2 * at);
  Pack<float, N> wide;
  for (int lane = 0; lane < N; ++lane) {
    wide.at[lane] = widen(bits.at[lane], type);
  }
  return wide;
}

template <int N> __device__ inline void store(char *values, int type, long long at, const Pack<float, N> &wide) {
  if (type == SINGLE) {
    *(Pack<float, N> *)(values + 4 * at) = wide;
    return;
  }
  Pack<unsigned short, N> bits;
  for (int lane = 0; lane < N; ++lane) {
    bits.at[lane] = narrow(wide.at[lane], type);
  }
  *(Pack<unsigned short, N> *)(values + 2 * at) = bits;
}

// With no weight, it only sums the squares of the gradient.
template <int N> __device__ inline void visit(const Job &job, long long at, double *sums) {
  const Pack<float, N> gradient = load<N>(job.gradient, job.gradient_type, at);
  if (job.weight == nullptr) {
    for (int lane = 0; lane < N; ++lane) {
      sums[0] += (double)gradient.at[lane] * gradient.at[lane];
    }
    return;
  }
  Pack<float, N> weight = load<N>(job.weight, job.weight_type, at), states[STATES + 1];
  for (int k = 0; k < STATES; ++k) {
    states[k] = load<N>((const char *)job.state[k], SINGLE, at);
  }
  for (int lane = 0; lane < N; ++lane) {
    float state[STATES + 1], measured[2] = {0, 0};
    for (int k = 0; k < STATES; ++k) {
      state[k] = states[k].at[lane];
    }
    apply(job.constants, weight.at[lane], gradient.at[lane], state, measured);
    for (int k = 0; k < STATES; ++k) {
      states[k].at[lane] = state[k];
    }
    for (int k = 0; MEASURES && k < 2; ++k) {
      sums[k] += (double)measured[k] * measured[k];
    }
  }
  for (int k = 0; k < STATES; ++k) {
    store<N>((char *)job.state[k], SINGLE, at, states[k]);
  }
  if (!MEASURES) {
    store<N>(job.weight, job.weight_type, at, weight);
  }
  if (job.working != nullptr) {
    store<N>(job.working, job.working_type, at, weight);
  }
}

// `totals` has two places for each chunk, if the pass measures.
extern "C" __global__ void __launch_bounds__(THREADS) pass(const Job *jobs, const Chunk *chunks, double *totals) {
  const Chunk chunk = chunks[blockIdx.x];
  const Job job = jobs[chunk.job];
  // Chunks start at multiples of four, so only a tensor that is a view of another can lie unevenly.
  unsigned long long addresses = (unsigned long long)job.weight | (unsigned long long)job.gradient | (unsigned long long)job.working;
  for (int k = 0; k < STATES; ++k) {
    addresses |= (unsigned long long)job.state[k];
  }
  const long long packed = addresses % 16 == 0 ? chunk.len / 4 * 4 : 0;
  double sums[2] = {0, 0};
  for (long long at = 4 * threadIdx.x; at < packed; at += 4 * THREADS) {
    visit<4>(job, chunk.start + at, sums);
  }
  for (long long at = packed + threadIdx.x; at < chunk.len; at += THREADS) {
    visit<1>(job, chunk.start + at, sums);
  }
#if MEASURES
  __shared__ double parts[2][THREADS];
  parts[0][threadIdx.x] = sums[0], parts[1][threadIdx.x] = sums[1];
  __syncthreads();
  // In a fixed order, so that runs repeat.
  if (threadIdx.x < 2) {
    double total = 0;
    for (int thread = 0; thread < THREADS; ++thread) {
      total += parts[threadIdx.x][thread];
    }
    totals[2ll * blockIdx.x + threadIdx.x] = total;
  }
#endif
}
