// Prints the best class of each sample, and writes the model as ONNX: classify MODEL SAMPLES.npy MODEL.onnx
#include <kiln/export.h>
#include <kiln/npy.h>

#include <algorithm>
#include <iostream>

int main(int count, char** words) try {
  if (count != 4) throw kiln::InputError("usage: classify MODEL SAMPLES.npy MODEL.onnx");
  const kiln::Program program = kiln::compile_file(words[1]);
  const kiln::Tensor scores = program.run(std::vector{kiln::load_npy(words[2])})[0];
  const int64_t classes = scores.shape().back();
  std::cout << "classes:";
  for (const float* row = scores.data<float>(); row < scores.data<float>() + scores.size(); row += classes) {
    std::cout << ' ' << std::max_element(row, row + classes) - row;
  }
  std::cout << '\n';
  kiln::write_onnx(kiln::Model(program), words[3]);
} catch (const kiln::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
