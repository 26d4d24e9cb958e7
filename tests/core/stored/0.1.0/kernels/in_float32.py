"""A Python callable: it takes the op's inputs, outputs and options in order, and returns the output."""

# kernelpool: 1
# op: gemm
# origin: kernelpool examples
# version: "1"
# dtypes: {x: [bf16, fp16]}
# requires: [not bias]


def product(x, w, bias, out, out_dtype):
    return (x.float() @ w.float().mT).to(out_dtype or x.dtype)
