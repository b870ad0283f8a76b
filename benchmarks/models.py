"""Race ONNX Runtime and OpenVINO on every FOLDER/NAME/model.onnx, with each CASE.npz beside it as the inputs.

python -m benchmarks.models FOLDER [--threads 1,2] [--only NAME/]

The published MiniLM is put into the folder first. The export scripts beside this one add more models.
"""

import argparse
import contextlib
import functools
import shutil
import statistics
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
from huggingface_hub import hf_hub_download

import regblock
from regblock.accuracy import relative_error
from regblock.profiling.timing import interleave

MINILM_LENGTHS = {"one-sentence": [12], "one-paragraph": [128], "mixed-batch": [96, 9, 31, 44, 17, 58, 26, 35] * 2}


def add_minilm(folder):
    for name, file in (("minilm", "model.onnx"), ("minilm-int8", "model_quantized.onnx")):
        if not (folder / name / "model.onnx").exists():
            (folder / name).mkdir(parents=True, exist_ok=True)
            for case, lengths in MINILM_LENGTHS.items():
                mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
                ids = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
                np.savez(folder / name / f"{case}.npz", input_ids=ids, attention_mask=mask, token_type_ids=0 * mask)
            shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), folder / name / "model.onnx")


def engines(model, threads):
    """Each as a function from a feed to outputs. OpenVINO is left out of a model that it can't load."""
    found = {}
    for module in (regblock, onnxruntime):
        options = module.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        found[module.__name__] = functools.partial(module.InferenceSession(str(model), options).run, None)
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    with contextlib.suppress(RuntimeError):
        request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
        found["openvino"] = functools.partial(request.infer, share_inputs=True, share_outputs=True)
    return found


def race(runners, feed, threads):
    """Seconds for each engine that can run the feed, and our error beside ONNX Runtime."""
    error = max(map(relative_error, runners["regblock"](feed), runners["onnxruntime"](feed)))
    calls = {name: functools.partial(run, feed) for name, run in runners.items()}
    try:
        calls.get("openvino", list)()
    except RuntimeError:
        del calls["openvino"]
    timings = interleave(list(calls.values()), 2, 0.15, settle=0.1 * (threads > 1))
    return {name: timing.median for name, timing in zip(calls, timings, strict=True)}, error


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", default=[1, 2], type=lambda text: list(map(int, text.split(","))))
    parser.add_argument("--only", default="", help="the models whose NAME/ holds this")
    arguments = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    add_minilm(arguments.folder)
    for threads in arguments.threads:
        print(f"\n| case, threads: {threads} | regblock, ms | ONNX Runtime | OpenVINO | speed-up | error |")
        print("|---|---|---|---|---|---|")
        ratios = []
        for model in sorted(arguments.folder.glob("*/model.onnx")):
            runners = engines(model, threads) if arguments.only in f"{model.parent.name}/" else {}
            for case in sorted(model.parent.glob("*.npz")) if runners else ():
                seconds, error = race(runners, dict(np.load(case)), threads)
                ratios.append(min(taken for name, taken in seconds.items() if name != "regblock") / seconds["regblock"])
                times = [f"{taken * 1e3:.4g}" for taken in seconds.values()] + ["fails"] * (3 - len(seconds))
                print(f"| {model.parent.name}/{case.stem} | {' | '.join(times)} | {ratios[-1]:.2f}x | {error:.0e} |")
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
