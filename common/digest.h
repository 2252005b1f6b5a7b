#pragma once

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace rollcall {

class Sha256 {
 public:
  Sha256();
  Sha256& Add(std::string_view bytes);
  // Ends the computation, and returns 64 lower-case digits.
  std::string Hex();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

}  // namespace rollcall
