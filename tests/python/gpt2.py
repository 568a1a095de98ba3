"""`make` saves a small GPT-2 with its tokenizer and a text, and prints what transformers makes of them.

`score FILE` prints the loss of that model with the weights of FILE.
"""

import json
import random
import sys

import torch
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import GPT2Config, GPT2LMHeadModel

CONTEXT = 70
PROMPTS = ["the red", "", "a cat saw the dog and the dog saw a bird, " * 12, "über"]


def windows(tokens):
    count = (len(tokens) - 1) // CONTEXT
    return [torch.tensor(tokens[ahead : count * CONTEXT + ahead]).view(count, CONTEXT) for ahead in (0, 1)]


def loss(model, tokens):
    x, y = windows(tokens)
    return torch.nn.functional.cross_entropy(model(x).logits.flatten(0, 1), y.flatten())


def continuation(model, tokenizer, prompt):
    tokens = tokenizer.encode(prompt).ids or [0]
    start = len(tokens)
    for _ in range(12):
        token = int(model(torch.tensor([tokens[-CONTEXT:]])).logits[0, -1].argmax())
        if token == 0:
            break
        tokens.append(token)
    return tokenizer.decode(tokens[start:])


if sys.argv[1] == "make":
    random.seed(0)
    torch.manual_seed(0)
    words = "the a cat dog bird saw and red blue über, naïve. ran\n home!\n\n".split(" ")
    text = " ".join(random.choices(words, k=40_000))
    with open("text.txt", "w") as file:
        file.write(text)
    with open("prompts.txt", "w") as file:
        file.write("\n".join(PROMPTS) + "\n")
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([text], 300, show_progress=False, special_tokens=["<|endoftext|>"])
    sizes = {"n_positions": 80, "n_embd": 24, "n_layer": 2, "n_head": 3, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=trained.get_vocab_size(), **sizes))
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.3
    model.save_pretrained("small", max_shard_size="40KB")
    trained.save("small/tokenizer.json")

tokenizer, model = (
    Tokenizer.from_file("small/tokenizer.json"),
    GPT2LMHeadModel.from_pretrained("small").eval(),
)
with open("text.txt") as file:
    tokens = tokenizer.encode(file.read()).ids
result = {"tokens": len(tokens)}
if sys.argv[1] == "make":
    with open("short.txt", "w") as file:
        file.write(tokenizer.decode(tokens[: CONTEXT + 1]))
    result["continuations"] = [continuation(model, tokenizer, prompt) for prompt in PROMPTS]
    loss(model, tokens[: CONTEXT + 1]).backward()
    stepped = {name: weight.detach() - 0.1 * weight.grad for name, weight in model.named_parameters()}
    save_file(stepped, "stepped.safetensors")
else:
    missing, unexpected = model.load_state_dict(load_file(sys.argv[2]), strict=False)
    assert (missing, unexpected) == (["lm_head.weight"], [])
with torch.no_grad():
    result["val_loss"] = float(loss(model, tokens[int(0.9 * len(tokens)) :]))
print(json.dumps(result))
