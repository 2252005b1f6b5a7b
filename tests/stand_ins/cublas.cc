// A stand-in for cuBLAS: column-major, checked, and queued on the stream.
#include <cstddef>

#include "tests/stand_ins/stream.h"

extern "C" {

int cublasCreate_v2(void** handle) {
  constexpr int kNotInitialized = 1;
  return *handle = handle, StandInContextError() == 0 ? 0 : kNotInitialized;
}
int cublasDestroy_v2(void* /*handle*/) { return 0; }
const char* cublasGetStatusString(int /*status*/) { return "an unsupported value was passed"; }

int cublasSgemm_v2(void* /*handle*/, int transpose_a, int transpose_b, int m, int n, int k,
                   const float* alpha, const float* a, int lda, const float* b, int ldb,
                   const float* beta, float* c, int ldc) {
  constexpr int kInvalidValue = 7;
  constexpr int kExecutionFailed = 13;
  if (StandInContextError() != 0) return kExecutionFailed;
  if (lda < (transpose_a != 0 ? k : m) || ldb < (transpose_b != 0 ? n : k) || ldc < m)
    return kInvalidValue;
  StandInEnqueue([=, scale = *alpha, keep = *beta] {
    for (ptrdiff_t column = 0; column < n; ++column) {
      for (ptrdiff_t row = 0; row < m; ++row) {
        float sum = 0;
        for (ptrdiff_t i = 0; i < k; ++i) {
          sum += a[transpose_a != 0 ? i + row * lda : row + i * lda] *
                 b[transpose_b != 0 ? column + i * ldb : i + column * ldb];
        }
        float& out = c[row + column * ldc];
        out = scale * sum + (keep == 0 ? 0 : keep * out);
      }
    }
    return true;
  });
  return 0;
}

}  // extern "C"
