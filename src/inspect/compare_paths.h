#pragma once

#include "backend/cpu/kernel_table.h"
#include "graft/inspect.h"

namespace graft {

// As the public function, with the fast path on `kernels` unless that is null.
PathAgreement compare_paths(const EngineOptions& options, const std::vector<TokenId>& tokens,
                            const std::optional<std::filesystem::path>& adapter,
                            const cpu::KernelTable* kernels,
                            const std::vector<int>& token_type_ids = {});

}  // namespace graft
