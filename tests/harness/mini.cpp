// A C interface to the Session API, for running files on a build of MNN that has no Python module.
#include <cstring>

#include <MNN/Interpreter.hpp>

static MNN::Interpreter* net;
static MNN::Session* session;

extern "C" bool load(const char* path) {
    MNN::Interpreter::destroy(net);
    MNN::ScheduleConfig config;
    config.numThread = 1;
    net = MNN::Interpreter::createFromFile(path);
    return net && (session = net->createSession(config));
}

// Writes the type's code, its bits and the sizes, and returns how many numbers those are.
extern "C" int describe(const char* name, bool isInput, int* numbers) {
    MNN::Tensor* tensor = isInput ? net->getSessionInput(session, name) : net->getSessionOutput(session, name);
    if (!tensor) return 0;
    numbers[0] = tensor->getType().code;
    numbers[1] = tensor->getType().bits;
    for (int axis = 0; axis < tensor->dimensions(); ++axis) numbers[2 + axis] = tensor->length(axis);
    return 2 + tensor->dimensions();
}

extern "C" void feed(const char* name, const void* data, size_t size) {
    MNN::Tensor* input = net->getSessionInput(session, name);
    MNN::Tensor host(input, MNN::Tensor::CAFFE);
    std::memcpy(host.host<void>(), data, size);
    input->copyFromHostTensor(&host);
}

extern "C" int run() { return net->runSession(session); }

extern "C" void fetch(const char* name, void* data, size_t size) {
    MNN::Tensor* output = net->getSessionOutput(session, name);
    MNN::Tensor host(output, MNN::Tensor::CAFFE);
    output->copyToHostTensor(&host);
    std::memcpy(data, host.host<void>(), size);
}
