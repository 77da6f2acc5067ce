"""Real Triton, serving a script behind the tensors and decorators of NeMo Export-Deploy's LLM API deployable.

Run by Triton's own interpreter as `deployment.py PORT FOLDER`. Tests steer it through the folder: the model
writes the tokens in `reply.json`, logs each batch to `batches.jsonl`, and waits while a file named `hold` exists.
A prompt of more than `MAX_WORDS` words fails its whole batch, since the deployable catches nothing.
"""

import json
import os
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
from pytriton.decorators import batch, first_value
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

PORT, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
MAX_WORDS = 200
OPTIONS = {"max_length": np.int64, "top_k": np.int64, "top_p": np.float32, "temperature": np.float32}


@batch
@first_value(*OPTIONS)
def infer(prompts, **options):
    texts = [row[0].decode() for row in prompts]
    with (FOLDER / "batches.jsonl").open("a") as log:
        print(json.dumps({"prompts": texts} | {name: value.item() for name, value in options.items()}), file=log)
    while (FOLDER / "hold").exists():
        time.sleep(0.005)
    for length in (len(text.split()) for text in texts):
        if length > MAX_WORDS:
            raise ValueError(f"The sum of prompt length ({length}.0) should not exceed max_num_tokens ({MAX_WORDS})")
    reply = json.loads((FOLDER / "reply.json").read_text())
    if isinstance(reply, str):
        raise RuntimeError(reply)
    text = "".join(reply[: options.get("max_length", 256)])
    return {"sentences": np.array([[text.encode()]] * len(texts), dtype=np.bytes_)}


def bind(triton, name, optional):
    inputs = [Tensor(name=key, shape=(-1,), dtype=dtype, optional=True) for key, dtype in optional.items()]
    triton.bind(
        model_name=name,
        infer_func=infer,
        inputs=[Tensor(name="prompts", shape=(-1,), dtype=bytes), *inputs],
        outputs=[Tensor(name="sentences", shape=(-1,), dtype=bytes)],
        config=ModelConfig(max_batch_size=8),
    )


# Triton's Python backend must find this interpreter's libpython before the system's.
os.environ["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")
config = TritonConfig(http_address="127.0.0.1", http_port=PORT, allow_grpc=False, allow_metrics=False)
with Triton(config=config) as triton:
    bind(triton, "other", {})
    bind(triton, "llm", OPTIONS | {"max_batch_size": np.int64})
    triton.serve()
