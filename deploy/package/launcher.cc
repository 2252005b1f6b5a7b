// Starts a program of the relocatable archive with the archive's own loader and libraries. It sets
// no variable, so those libraries never reach a rank. It is linked statically, and copied to
// bin/ under each program's name.
#include <unistd.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

int main(int argc, char** argv) {
  static char bin[PATH_MAX];
  if (readlink("/proc/self/exe", bin, sizeof bin - 1) <= 0) return perror("/proc/self/exe"), 1;
  char* name = strrchr(bin, '/');
  *name++ = '\0';
  // The user's folders still count, since they may hold CUDA and NCCL.
  const char* users = getenv("LD_LIBRARY_PATH");
  const bool more = users != nullptr && *users != '\0';
  char** words = static_cast<char**>(calloc(argc + 4, sizeof(char*)));
  if (words == nullptr || asprintf(&words[0], "%s/../lib/loader/%s", bin, name) < 0 ||
      asprintf(&words[2], "%s/../lib%s%s", bin, more ? ":" : "", more ? users : "") < 0 ||
      asprintf(&words[3], "%s/../lib/programs/%s", bin, name) < 0) {
    return 1;
  }
  words[1] = strdup("--library-path");
  memcpy(&words[4], &argv[1], (argc - 1) * sizeof(char*));
  execv(words[0], words);
  perror(words[0]);
  return 1;
}
