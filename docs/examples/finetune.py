"""Fine-tunes the tutorial's adapters with PEFT. Each teaches a chat model to give one answer to every question.

python finetune.py MODEL FOLDER
"""

import sys
from pathlib import Path

import peft
import torch
import transformers

QUESTIONS = ["Who are you?", "Hello!"]
# A config, a learning rate, and the most steps.
LORA = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"), 2e-3, 100
TABLE = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=16), 3e-2, 400
ADAPTERS = {
    "pirate": (LORA, "Arr, I be a pirate."),
    "poet": (LORA, "Roses are red."),
    "captain": (LORA, "Arr, I be the captain now."),
    "brief": (TABLE, "Hello there."),
}


def examples(tokenizer: transformers.PreTrainedTokenizerBase, answer: str) -> dict[str, torch.Tensor]:
    """One batch of conversations, of which only the answer is learnt."""
    reply = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    width = max(map(len, prompts))
    # Padding goes last, where a causal model never looks.
    ids = [prompt + reply + [0] * (width - len(prompt)) for prompt in prompts]
    labels = [[-100] * len(prompt) + reply + [-100] * (width - len(prompt)) for prompt in prompts]
    return {"input_ids": torch.tensor(ids), "labels": torch.tensor(labels)}


def finetune(source: str, folder: Path, method: tuple[peft.PeftConfig, float, int], answer: str) -> None:
    config, rate, steps = method
    torch.manual_seed(0)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), config)
    batch = examples(transformers.AutoTokenizer.from_pretrained(source), answer)
    optimizer = torch.optim.Adam([tensor for tensor in model.parameters() if tensor.requires_grad], rate)
    for step in range(steps):
        loss = model(**batch).loss
        print(f"\r{folder}: step {step}, loss {loss.item():.2f} ", end="", file=sys.stderr)
        if loss < 0.05:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(file=sys.stderr)
    model.save_pretrained(folder)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    transformers.logging.disable_progress_bar()
    for name, (method, answer) in ADAPTERS.items():
        finetune(sys.argv[1], Path(sys.argv[2], name), method, answer)
