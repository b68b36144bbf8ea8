#include "layers/image_features.h"

#include <algorithm>
#include <vector>

namespace graft {

void replace_image_embeddings(const Step& step, Tensor hidden) {
  if (step.image_rows.empty()) return;
  Backend& backend = *step.rows.backend;
  const Arena::Scope temporaries(backend.arena());
  const Tensor all = step.image_features;
  const Tensor first = all.cols == hidden.cols ? all : step.rows.columns(all, 0, hidden.cols);
  backend.scatter_rows(first, step.image_rows, hidden);
}

void add_deepstack_features(const Step& step, int layer, Tensor hidden) {
  if (step.image_rows.empty() || layer + 1 >= step.image_features.cols / hidden.cols) return;
  const bool has_all_rows = hidden.rows == step.rows.count();
  std::vector<int> of_features;
  std::vector<int> of_hidden;
  for (int index = 0; index < std::ssize(step.image_rows); ++index) {
    int row = step.image_rows[index];
    if (!has_all_rows) {
      const auto found = std::ranges::lower_bound(step.output_indexes, row);
      if (found == step.output_indexes.end() || *found != row) continue;
      row = static_cast<int>(found - step.output_indexes.begin());
    }
    of_features.push_back(index * (step.image_features.cols / hidden.cols) + layer + 1);
    of_hidden.push_back(row);
  }
  if (of_hidden.empty()) return;

  Backend& backend = *step.rows.backend;
  const Arena::Scope temporaries(backend.arena());
  const Tensor sums = backend.allocate(static_cast<int>(of_hidden.size()), hidden.cols);
  const Tensor addends = backend.allocate(sums.rows, sums.cols);
  backend.gather_rows(hidden, of_hidden, sums);
  backend.gather_rows(step.image_features.split_rows(hidden.cols), of_features, addends);
  backend.add_to(sums, addends);
  backend.scatter_rows(sums, of_hidden, hidden);
}

}  // namespace graft
