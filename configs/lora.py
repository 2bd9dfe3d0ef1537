"""Low-rank adapters (LoRA) on a frozen model: a run, an export or an import.

    python kd_main.py --cfg=configs/lora.py --cfg.aux.base=runs/dit --cfg.aux.data=~/photos

The base gives the network, process, codec and conditions, and each `aux` field that is None. The
classes are the data's. `lora.py:text` adds a condition, as do `paired`, `paired:masks`, `superres`,
`inpaint` and `vector`.
"""

from kauldron import konfig

from diffuse import load_config

with konfig.imports(lazy=True):
    from diffuse import conditions, optim, tasks, training


def get_config(added: str = "") -> konfig.ConfigDict:
    kinds = {
        "paired": conditions.PairedImage,
        "paired:masks": conditions.ClassMap,
        "superres": conditions.LowResolution,
        "inpaint": conditions.KnownPixels,
        "text": conditions.Text,
        "vector": conditions.Vector,
    }
    names = added.split(",") if added else []
    if not kinds.keys() >= set(names):
        raise ValueError(f"The conditions to add are {', '.join(kinds)}, with commas between.")

    cfg = load_config("base")
    cfg.num_train_steps = 1000
    cfg.aux.update(base="runs/dit", allow_imports=False, rank=16)
    cfg.aux.update(batch_size=8, learning_rate=2e-3, checkpoint_every=500)
    cfg.aux.update(image_size=None, length=None, solver=None, sample_steps=None, guidance=None)
    aux = cfg.ref.aux

    def its(part: str, **changes: object) -> konfig.ConfigDict:
        return training.description_of(
            source=aux.base, part=part, allow_imports=aux.allow_imports, **changes
        )

    for part, given in ("image_size", aux.image_size), ("length", aux.length), ("normalise", None):
        cfg.train_ds[part] = training.reading_of(aux.base, part, aux.allow_imports, given)
    cfg.train_ds.update(kind=its("kind"), channels=its("channels"), codec=its("codec"))
    guidance = its("sampler.guidance", scale=aux.guidance)
    cfg.model = tasks.Adaptation(
        base=tasks.StoredModel(source=aux.base, allow_imports=aux.allow_imports),
        rank=aux.rank,
        network=its("network"),
        conditions=tuple(kinds[name]() for name in names),
        process=its("process"),
        objective=training.objective_of(source=aux.base, allow_imports=aux.allow_imports),
        sampler=its("sampler", solver=aux.solver, steps=aux.sample_steps, guidance=guidance),
        pixel_margin=its("pixel_margin"),
    )

    cfg.schedules = {
        "learning_rate": optim.trapezoid(peak=aux.learning_rate, steps=cfg.ref.num_train_steps)
    }
    cfg.optimizer = optim.muon(learning_rate=cfg.ref.schedules["learning_rate"], turbo=True)
    cfg.averages = {"ema": optim.PowerEMA(length=0.05)}
    cfg.evals.samples.update(num_samples=30, most_steps=25)  # A released DDPM would take 1,000.
    return cfg
