"""Reads a run folder with TensorBoard's own reader and with `safetensors`."""

import json
import sys

from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

run = sys.argv[1]
events = EventAccumulator(f"{run}/tensorboard").Reload()
scalars = {
    tag: [[event.step, event.value] for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]
}
shapes = {
    name: list(array.shape)
    for file in ["model", "state"]
    for name, array in load_file(f"{run}/checkpoints/last/{file}.safetensors").items()
}
print(json.dumps({"scalars": scalars, "shapes": shapes}))
