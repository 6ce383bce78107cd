import atexit
import sys

import torch
from torch import nn

method = None


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        encoder = nn.Linear(128, 128)
        if method == "fork":
            assert type(encoder.to("cpu").weight) is nn.Parameter
        return encoder(torch.full((128,), index**2.0)).detach()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Linear(128, 128).to("cpu")
    atexit.register(lambda: print(model.weight.sum().item()))
    for method in sys.argv[1:]:
        for batch in torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context=method):
            print(model(batch).sum().item())
