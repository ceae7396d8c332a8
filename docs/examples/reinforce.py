"""A reinforcement-learning loop that rewards short tokens: generate on the runtime, train, send what was trained.

python reinforce.py SOURCE NAME          # a PEFT adapter. NAME is served from SOURCE in float32, with max_lora_rank=8
python reinforce.py SOURCE NAME --full   # all weights, which are updated in place
"""

import sys

import peft
import torch
import transformers

import enginehouse

TEMPERATURE = 0.8


def train(client: enginehouse.Client, source: str, name: str, steps: int = 5, full: bool = False) -> float:
    """Returns the widest gap between the runtime's log probabilities and the trainer's."""
    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    policy = base if full else peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    trainable = [tensor for tensor in policy.parameters() if tensor.requires_grad]
    optimizer = torch.optim.Adam(trainable, 1e-4 if full else 3e-3)
    prompt, gap = list(client.tokenize(name, "Once upon a time")), 0.0
    sampling = {"temperature": TEMPERATURE, "top_k": 0, "top_p": 1.0, "n": 8, "max_tokens": 8, "ignore_eos": True}
    for step in range(steps):
        if full:
            client.update_weights(name, policy.state_dict(), version=f"step-{step}")
        else:
            sampling["lora"] = client.put_lora(name, "policy", policy).name
        samples = client.generate(name, prompt, seed=step, logprobs=0, sampled_logprobs=True, **sampling)
        tokens = torch.tensor([sample.token_ids for sample in samples.sequences])
        served = torch.tensor([[entry.logprob for entry in sample.logprobs] for sample in samples.sequences])
        rewards = -torch.tensor([float(len(sample.text)) for sample in samples.sequences])

        logits = policy(torch.cat([torch.tensor([prompt] * len(tokens)), tokens], 1)).logits[:, len(prompt) - 1 : -1]
        trained = (logits / TEMPERATURE).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
        gap = max(gap, (trained - served).abs().max().item())
        loss = -((rewards - rewards.mean())[:, None] * (trained - served).exp()).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: reward {rewards.mean():.1f}, log probabilities within {gap:.1e}", file=sys.stderr)
    return gap


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[3:] not in ([], ["--full"]):
        sys.exit(__doc__)
    with enginehouse.Client() as client:
        train(client, sys.argv[1], sys.argv[2], full="--full" in sys.argv)
