#include <lockstep/lockstep.hpp>

#include <vector>

using namespace lockstep;

int main() {
  const World world;
  const Context& context = world.context();
  nn::Sequential model(context);
  model.add<nn::Linear>(2, 16, nn::Kaiming{.seed = 1});
  model.add<nn::ReLU>();
  model.add<nn::Linear>(16, 1, nn::Kaiming{.seed = 2});
  nn::MeanSquaredError loss(context);
  ShardedAdamW optimizer(world, model.parameters(), {.adamw = {.lr = 0.02}});

  const Tensor x = context.upload(std::vector<float>{0, 0, 0, 1, 1, 0, 1, 1}, {4, 2});
  loss.set_target(context.upload(std::vector<float>{0, 1, 1, 0}, {4, 1}));
  for (int step = 0; step < 200; ++step) {
    loss.forward(model.forward(x, nn::Mode::training), nn::Mode::training);
    model.zero_gradients();
    model.backward(loss.backward(optimizer.loss_scale()));
    optimizer.step();
  }
  const Tensor error = loss.forward(model.forward(x, nn::Mode::inference), nn::Mode::inference);
  return context.download(error).front() < 0.01F ? 0 : 1;
}
class Doubling final : public nn::Layer {
 public:
  using Layer::Layer;

  Tensor forward(const Tensor& input, nn::Mode /*mode*/) override { return doubled(input); }
  Tensor backward(const Tensor& output_grad) override { return doubled(output_grad); }

 private:
  Tensor doubled(const Tensor& from) const {
    if (from.dtype != DType::fp32) throw TensorError("Doubling is for fp32");
    Tensor to = context().empty(from.shape);
    for (Index i = 0; i < to.size(); ++i) {
      static_cast<float*>(to.data)[i] = 2 * static_cast<const float*>(from.data)[i];
    }
    return to;
  }
};

void add_it(nn::Sequential& model) { model.add<Doubling>(); }
