#include "common/random.h"

#include <unistd.h>

#include "common/status.h"

namespace rollcall {

uint64_t RandomId() {
  uint64_t id = 0;
  while (id == 0) INVARIANT(getentropy(&id, sizeof id) == 0);
  return id;
}

}  // namespace rollcall
