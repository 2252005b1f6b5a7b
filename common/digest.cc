#include "common/digest.h"

#include <absl/strings/escaping.h>
#include <openssl/evp.h>

#include "common/status.h"

namespace rollcall {

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  INVARIANT(context_ && EVP_DigestInit(context_.get(), EVP_sha256()) == 1);
}

Sha256& Sha256::Add(std::string_view bytes) {
  INVARIANT(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
  return *this;
}

std::string Sha256::Hex() {
  std::string digest(32, '\0');
  auto* bytes = reinterpret_cast<unsigned char*>(digest.data());
  INVARIANT(EVP_DigestFinal(context_.get(), bytes, nullptr) == 1);
  return absl::BytesToHexString(digest);
}

}  // namespace rollcall
