/* The pieces that a header may need, with two blank lines between them. It gets the first, and
   each whose name something in it uses. */


/* A net_v is NET_LANES floats. Define that as 1 for plain loops without any extension. */
#ifndef NET_LANES
#if !(defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 9))
#define NET_LANES 1
#elif defined(__AVX512F__) && NET_PAD >= 16
#define NET_LANES 16
#elif defined(__AVX2__)
#define NET_LANES 8
#elif defined(__SSE2__) || defined(__aarch64__) || defined(__wasm_simd128__)
#define NET_LANES 4
#else
#define NET_LANES 1
#endif
#endif

#if NET_LANES > 1
typedef float net_v __attribute__((vector_size(4 * NET_LANES)));
typedef uint32_t net_u __attribute__((vector_size(4 * NET_LANES)));
typedef int32_t net_i __attribute__((vector_size(4 * NET_LANES)));
#define NET_CONVERT(x, type) __builtin_convertvector(x, type)
#define NET_IF(test, a, b) ((net_v)(((net_u)(test) & (net_u)(a)) | (~(net_u)(test) & (net_u)(b))))
#define NET_INLINE static inline __attribute__((always_inline, unused))
#define NET_ALIGNED __attribute__((aligned(4 * NET_LANES)))
#define NET_UNROLL _Pragma("GCC unroll 16")
#else
typedef float net_v;
typedef uint32_t net_u;
typedef int32_t net_i;
#define NET_CONVERT(x, type) ((type)(x))
#define NET_IF(test, a, b) ((test) ? (a) : (b))
#define NET_INLINE static inline
#define NET_ALIGNED
#define NET_UNROLL
#endif

/* Over n >= NET_LANES floats. The last vector may overlap the one before it. */
#define NET_EACH(i, n)                \
  for (int done = 0, i = 0; done < n; \
       done += NET_LANES, i = n % NET_LANES && done + NET_LANES > n ? n - NET_LANES : done)


NET_INLINE net_v net_all(float x) {
  const net_v zero = {0};
  return x - zero;
}


NET_INLINE net_v net_get(const float *from) {
  net_v v;
  memcpy(&v, from, sizeof v);
  return v;
}


NET_INLINE void net_put(float *to, net_v v) { memcpy(to, &v, sizeof v); }


/* Of at most n floats. */
NET_INLINE net_v net_get_some(const float *from, int n) {
#if NET_LANES > 1
  net_v v = {0};
  NET_UNROLL for (int k = 0; k < NET_LANES; ++k) if (k < n) v[k] = from[k];
  return v;
#else
  (void)n;
  return *from;
#endif
}


NET_INLINE void net_put_some(float *to, net_v v, int n) {
#if NET_LANES > 1
  NET_UNROLL for (int k = 0; k < NET_LANES; ++k) if (k < n) to[k] = v[k];
#else
  (void)n;
  *to = v;
#endif
}


NET_INLINE net_u net_bits(net_v x) {
  net_u bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}


NET_INLINE net_v net_from_bits(net_u bits) {
  net_v x;
  memcpy(&x, &bits, sizeof x);
  return x;
}


/* a b + c. In its ISO modes GCC would not fuse the two. */
NET_INLINE net_v net_mad(net_v a, net_v b, net_v c) {
#if NET_LANES == 16 && defined(__AVX512F__) && !defined(__clang__)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif NET_LANES == 8 && defined(__FMA__) && !defined(__clang__)
  return __builtin_ia32_vfmaddps256(a, b, c);
#else
  return a * b + c;
#endif
}


NET_INLINE net_v net_abs(net_v x) { return net_from_bits(net_bits(x) & 0x7fffffffu); }


/* A state that fades stops at 0, so that denormal numbers do not slow the processor down. */
NET_INLINE net_v net_flush(net_v x, net_v least) { return NET_IF(net_abs(x) < least, net_all(0), x); }


NET_INLINE net_v net_relu(net_v x) { return NET_IF(x < 0.0f, net_all(0), x); }


NET_INLINE net_v net_less(net_v a, net_v b) { return NET_IF(a < b, net_all(1), net_all(0)); }


NET_INLINE net_v net_less_equal(net_v a, net_v b) { return NET_IF(a <= b, net_all(1), net_all(0)); }


NET_INLINE net_v net_equal(net_v a, net_v b) { return NET_IF(a == b, net_all(1), net_all(0)); }


NET_INLINE net_v net_where(net_v test, net_v a, net_v b) { return NET_IF(test != 0.0f, a, b); }


NET_INLINE net_v net_maximum(net_v a, net_v b) { return NET_IF((a > b) | (a != a), a, b); }


NET_INLINE net_v net_minimum(net_v a, net_v b) { return NET_IF((a < b) | (a != a), a, b); }


/* From the nearer end, which it therefore reaches exactly. */
NET_INLINE net_v net_lerp(net_v start, net_v end, net_v weight) {
  const net_v size = net_abs(weight);
  return net_mad(NET_IF(size < 0.5f, weight, weight - 1.0f), end - start, NET_IF(size < 0.5f, start, end));
}


/* exp(2 x) = power (q + r) / (q - r), with |r| <= ln 2 / 4 and a fit of q = r / tanh r. */
typedef struct { net_v power, q, r; } net_parts;
NET_INLINE net_parts net_split(net_v x, float scale) {
  const net_v shifted = net_mad(x, net_all(scale * 2.88539008f), net_all(12583039.0f));
  const net_v n = NET_CONVERT((net_i)(net_bits(shifted) - 0x4b40007fu), net_v);
  const net_v r = net_mad(n, net_all(-0.346573591f), x * scale), square = r * r;
  const net_v q = net_mad(square, net_mad(square, net_all(-0.02213177f), net_all(0.33333247f)), net_all(1));
  const net_parts parts = {net_from_bits(net_bits(shifted) << 23), q, r};
  return parts;
}


NET_INLINE net_v net_exp(net_v x) {
  const net_v inside = NET_IF(x > 89.0f, net_all(89), NET_IF(x < -87.3f, net_all(0), x));
  const net_parts e = net_split(NET_IF(x > 80.0f, inside - 1.0f, inside), 0.5f);
  const net_v power = e.power * ((e.q + e.r) / (e.q - e.r));
  return NET_IF(x < -87.3f, net_all(0), NET_IF(x > 80.0f, power * 2.71828183f, power));
}


/* At -88.5 the power is infinite, and the result 0. */
NET_INLINE net_v net_sigmoid(net_v x) {
  const net_parts e = net_split(NET_IF(x > 40.0f, net_all(40), NET_IF(x < -87.3f, net_all(-88.5f), x)), -0.5f);
  return (e.q - e.r) / net_mad(e.power, e.q + e.r, e.q - e.r);
}


NET_INLINE net_v net_tanh(net_v x) {
  const net_parts e = net_split(NET_IF(net_abs(x) > 20.0f, net_all(20), net_abs(x)), 1);
  const net_v excess = net_mad(e.power, net_all(0.5f), net_all(-0.5f));
  const net_v size = net_mad(excess, e.q + e.r, e.r) / net_mad(excess, e.q + e.r, e.q);
  return net_from_bits(net_bits(size) | (net_bits(x) & 0x80000000u));
}


NET_INLINE net_v net_softplus(net_v x) { return net_relu(x) + net_log1p(net_exp(-net_abs(x))); }


/* A float16 of at most 1. The second form is right for its smallest numbers. */
NET_INLINE net_v net_from_half(net_u half) {
  const net_v large = net_from_bits(((half & 0x7fffu) << 13) + 0x38000000u), small = large + large - 6.103515625e-5f;
  return net_from_bits(net_bits(NET_IF(small < large, small, large)) | (half & 0x8000u) << 16);
}


/* y = addend + x W for 8 vectors of columns or fewer, whose rows lie `stride` apart. Few columns
   take several rows at a time, as each sum waits for the one before it. */
NET_INLINE void net_block(float *y, const float *addend, const float *x, const net_weight *w,
                          const float *scales, int depth, int stride, int vectors) {
  const int rows = depth < 4 || vectors > 4 ? 1 : vectors > 2 ? 2 : 4;
  net_v sums[8];
  NET_UNROLL for (int j = 0; j < 8; ++j)
    sums[j] = addend && !scales && j < vectors ? net_get(addend + j * NET_LANES) : net_all(0);
  for (int k = 0; k < depth; k += rows) {
    NET_UNROLL for (int j = 0; j < 8; ++j) {
      const int row = k + j / vectors;
      if (j < rows * vectors && (depth % rows == 0 || row < depth))
        sums[j] = net_mad(net_all(x[row]), net_weights(w + row * stride + j % vectors * NET_LANES), sums[j]);
    }
  }
  NET_UNROLL for (int j = 0; j < 8; ++j) {
    net_v sum = sums[j];
    if (j >= vectors) break;
    if (rows > 1) sum += sums[(j + vectors) % 8];
    if (rows > 2) sum += sums[(j + 2 * vectors) % 8] + sums[(j + 3 * vectors) % 8];
    if (scales) sum = net_mad(sum, net_get(scales + j * NET_LANES), addend ? net_get(addend + j * NET_LANES) : net_all(0));
    net_put(y + j * NET_LANES, sum);
  }
}


/* The same for `columns` of a strip, from the column `first` of the whole on. */
NET_INLINE void net_strip(float *y, const float *addend, const float *x, const net_weight *w,
                          const float *scales, int depth, int first, int columns) {
  const int whole = columns - columns % (8 * NET_LANES);
  y += first;
  w += first * depth;
  addend = addend ? addend + first : addend;
  scales = scales ? scales + first : scales;
  for (int j = 0; j < whole; j += 8 * NET_LANES)
    net_block(y + j, addend ? addend + j : addend, x, w + j, scales ? scales + j : scales, depth, columns, 8);
  if (whole < columns)
    net_block(y + whole, addend ? addend + whole : addend, x, w + whole, scales ? scales + whole : scales,
              depth, columns, (columns - whole) / NET_LANES);
}


/* y = addend + x W, where the addend and the columns' scales may be null. W lies in strips of
   64 columns. Going `backwards` at every other step starts with what is still cached. */
NET_INLINE void net_product(float *y, const float *addend, const float *x, const net_weight *w,
                            const float *scales, int depth, int columns, int backwards) {
  const int width = 64, strips = columns / width;
  for (int s = 0; s < strips; ++s)
    net_strip(y, addend, x, w, scales, depth, (backwards ? strips - 1 - s : s) * width, width);
  if (columns % width) net_strip(y, addend, x, w, scales, depth, strips * width, columns % width);
}


NET_INLINE float net_dot(const float *x, const float *w, int n) {
  net_v sums = net_all(0);
  float lanes[NET_LANES], total = 0;
  for (int k = 0; k + NET_LANES <= n; k += NET_LANES) sums = net_mad(net_get(x + k), net_get(w + k), sums);
  net_put(lanes, sums);
  NET_UNROLL for (int half = NET_LANES / 2; half > 0; half /= 2)
    for (int k = 0; k < half; ++k) lanes[k] += lanes[k + half];
  for (int k = n - n % NET_LANES; k < n; ++k) total += x[k] * w[k];
  return total + lanes[0];
}


/* y[o, i] = the sum over t of x[o, t, i]. */
NET_INLINE void net_sum(float *y, const float *x, int outer, int times, int inner) {
  for (int j = 0; j < outer * inner; ++j) {
    const float *line = x + j / inner * times * inner + j % inner;
    float sums[4] = {0, 0, 0, 0};
    for (int t = 0; t + 4 <= times; t += 4)
      for (int k = 0; k < 4; ++k) sums[k] += line[(t + k) * inner];
    for (int t = times - times % 4; t < times; ++t) sums[0] += line[t * inner];
    y[j] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
}


/* y[o, i] = the maximum over t of x[o, t, i]. */
NET_INLINE void net_max(float *y, const float *x, int outer, int times, int inner) {
  for (int j = 0; j < outer * inner; ++j) {
    const float *line = x + j / inner * times * inner + j % inner;
    float top = line[0];
    for (int t = 1; t < times; ++t) top = line[t * inner] > top || line[t * inner] != line[t * inner] ? line[t * inner] : top;
    y[j] = top;
  }
}


/* y[o, t, i] = x[o, i]. */
NET_INLINE void net_repeat(float *y, const float *x, int outer, int times, int inner) {
  for (int j = 0; j < outer * times; ++j)
    for (int i = 0; i < inner; ++i) y[j * inner + i] = x[j / times * inner + i];
}


/* For each group, an m x k matrix times a k x n one. Either may lie transposed. */
NET_INLINE void net_contract(float *y, const float *a, const float *b, int groups, int m, int k, int n,
                             int a_transposed, int b_transposed) {
  for (int g = 0; g < groups; ++g, a += m * k, b += k * n, y += m * n) {
    for (int j = 0; j < m * n; ++j) {
      float sum = 0;
      for (int d = 0; d < k; ++d)
        sum += a[a_transposed ? d * m + j / n : j / n * k + d] * b[b_transposed ? j % n * k + d : d * n + j % n];
      y[j] = sum;
    }
  }
}
