// Looks at CUDA for processes that must not load it themselves. Prints the number of visible GPUs,
// and then a report. With --thorough it looks at the libraries even if there is no GPU.
#include <fmt/format.h>

#include "worker/cuda/survey.h"

int main(int argc, char** argv) {
  const rollcall::CudaSurvey survey =
      rollcall::SurveyHere(argc > 1 && std::string_view(argv[1]) == "--thorough");
  fmt::print("{}\n{}\n", survey.driver.gpus.size(), rollcall::FormatSurvey(survey));
  return 0;
}
