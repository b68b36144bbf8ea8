// Continues one prompt with a model and with each of its adapters, all in one batch.
//
//   generate MODEL_FOLDER "TOKEN IDS" [ADAPTER_FOLDER...]

#include <graft/engine.h>

#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv, argv + argc);
  if (arguments.size() < 3) {
    std::cerr << "usage: generate MODEL_FOLDER \"TOKEN IDS\" [ADAPTER_FOLDER...]\n";
    return 2;
  }
  graft::Engine engine({.model = arguments[1]});

  std::istringstream ids(arguments[2]);
  graft::Request request;
  request.prompt_token_ids.assign(std::istream_iterator<graft::TokenId>(ids), {});
  request.sampling = {.max_tokens = 8, .temperature = 0};

  std::vector<std::string> names = {"base"};
  std::vector<graft::Request> requests = {request};
  for (std::size_t i = 3; i < arguments.size(); ++i) {
    request.adapter = engine.load_adapter(arguments[i]);
    requests.push_back(request);
    names.push_back(arguments[i]);
  }

  const std::vector<graft::Output> outputs = engine.generate(requests);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    std::cout << names[i] << ':';
    for (const graft::TokenId id : outputs[i].token_ids) std::cout << ' ' << id;
    std::cout << outputs[i].error << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
