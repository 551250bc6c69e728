"""Whether torch.compile works here. It needs a compiler at run time, which many nodes lack."""


def compile_fault(device: str) -> str:
    import torch

    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        return " ".join(str(error).strip().split("\n\n")[0].split())[:200]
    return ""
