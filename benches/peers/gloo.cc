// Gloo's all-reduce behind the interface that main.rs loads.
#include <gloo/allreduce.h>
#include <gloo/barrier.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

static std::shared_ptr<gloo::rendezvous::Context> context;

extern "C" void peer_start(int rank, int ranks, const char *folder) {
  auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
  gloo::rendezvous::FileStore store(folder);
  context = std::make_shared<gloo::rendezvous::Context>(rank, ranks);
  context->connectFullMesh(store, device);
}

extern "C" void peer_stop() { context.reset(); }

extern "C" void peer_run(int collective, float *send, float *recv, size_t count) {
  gloo::AllreduceOptions options(context);
  if (collective == 0) options.setInput(send, count);
  options.setOutput(recv, count);
  options.setReduceFunction(static_cast<void (*)(void *, const void *, const void *, size_t)>(&gloo::sum<float>));
  gloo::allreduce(options);
}
