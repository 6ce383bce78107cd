"""Programs as users write them, with no word of offload_core. Each runs with a DeepSpeed config, or with None."""

import os

import accelerate
import datasets
import peft
import torch
import transformers
import trl
from accelerate.utils import DeepSpeedPlugin
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from trl import DPOTrainer, SFTTrainer

BATCH = 4  # over all ranks
ROWS = torch.randint(3, 256, (32, 12), generator=torch.Generator().manual_seed(0))
TOKENS = [{"input_ids": row, "labels": row} for row in ROWS]


def batch_per_rank():
    return BATCH // int(os.environ.get("WORLD_SIZE", "1"))


def arguments(config, kind=transformers.TrainingArguments, **changes):
    settings = {
        "per_device_train_batch_size": batch_per_rank(),
        "per_device_eval_batch_size": batch_per_rank(),
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-5,
        "max_grad_norm": 0.5,
        "max_steps": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
    }
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    return kind("out", deepspeed=config, **{**settings, **quiet, **changes})


def load():
    return transformers.AutoModelForCausalLM.from_pretrained("../model")


def logged(trainer):
    keys = ("loss", "grad_norm", "eval_loss")
    return {key: [entry[key] for entry in trainer.state.log_history if key in entry] for key in keys}


def trainer(config, lora=False, loads_first=False, resume=None, **changes):
    model = load() if loads_first else None
    args = arguments(config, save_strategy="steps", save_steps=2, **changes)
    model = model or load()
    if lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    trainer = transformers.Trainer(model, args, train_dataset=TOKENS, eval_dataset=TOKENS[:8])
    trainer.train(resume_from_checkpoint=resume)
    trainer.evaluate()
    trainer.save_model("tuned")
    return logged(trainer)


def from_scratch(config):
    args = arguments(config)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("../model"))
    model.resize_token_embeddings(300)
    trainer = transformers.Trainer(model, args, train_dataset=TOKENS)
    trainer.train()
    return logged(trainer)


def evaluation(config):
    args = arguments(config)
    return [transformers.Trainer(load(), args).evaluate(TOKENS[:8])["eval_loss"]]


def inference(config):
    if config:
        import deepspeed

        kept = transformers.integrations.HfDeepSpeedConfig(config)
        model = deepspeed.initialize(model=load(), config_params=kept.config)[0].module
    return (model if config else load()).generate(ROWS[:1], max_new_tokens=4)[0].tolist()


def loop(config, optimizer_class="AdamW", resume=False):
    plugin = config and DeepSpeedPlugin(hf_ds_config=config)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
    model = load()

    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step // ranks))

    if config and "optimizer" in config:
        ranks, optimizer = 1, DummyOptim(model.parameters(), lr=1e-3, weight_decay=0.01)
        scheduler = DummyScheduler(optimizer, lr_scheduler_callable=schedule)
    else:  # accelerate steps this scheduler once for each rank
        ranks = accelerator.num_processes
        scheduler = schedule(optimizer := getattr(torch.optim, optimizer_class)(model.parameters(), lr=1e-3))
    loader = torch.utils.data.DataLoader(TOKENS, batch_per_rank())
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    losses = []
    for number, batch in enumerate(loader):
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        losses.append(accelerator.gather(loss.detach()).mean().item())
        if number == 1 and resume:
            accelerator.save_state("state")
            accelerator.load_state("state")
    return losses


def native(config):
    """A script for DeepSpeed itself, with a second model that only infers."""

    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Embedding(256, 512), torch.nn.Linear(512, 512))

    def loss_of(model, teacher, rows):
        return (model(rows) - teacher(rows).detach().flip(-1)).square().mean()

    losses = []
    if config is None:
        model, teacher = build(), build()
        optimizer = torch.optim.SGD(model.parameters(), lr=10)
        for rows in ROWS[:24, :2].split(8):
            losses.append(loss_of(model, teacher, rows))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return [loss.item() for loss in losses]
    import deepspeed

    with deepspeed.zero.Init():
        model = build()
    model = deepspeed.initialize(
        model=model, optimizer=torch.optim.SGD(model.parameters(), lr=10), config=config
    )[0]
    teacher = deepspeed.initialize(model=build(), config={"zero_optimization": {"stage": 0}})[0]
    for rows in ROWS[:24, :2].split(8):
        model.backward(loss := loss_of(model, teacher, rows.chunk(model.world_size)[model.global_rank]))
        model.step()
        deepspeed.comm.all_reduce(loss := loss.detach())
        losses.append(loss.item() / model.world_size)
    return losses


def text(row):
    return " ".join(f"w{token}" for token in row.tolist())


def sft(config):
    data = datasets.Dataset.from_list([{"text": text(row)} for row in ROWS])
    trainer = SFTTrainer("../model", arguments(config, trl.SFTConfig), train_dataset=data)
    trainer.train()
    return logged(trainer)


def dpo(config):
    pairs = [{"prompt": text(r[:4]) + " ", "chosen": text(r[4:8]), "rejected": text(r[8:])} for r in ROWS]
    trainer = DPOTrainer(
        "../model", args=arguments(config, trl.DPOConfig), train_dataset=datasets.Dataset.from_list(pairs)
    )
    trainer.train()
    with trl.models.unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model:
        model.generate(ROWS[:1], max_new_tokens=2)  # as GRPO does
    return logged(trainer)


def measured(program, *arguments, **options):
    from offload_core._run.current import run

    return globals()[program](*arguments, **options), run.placement().shared_engine().stats()
