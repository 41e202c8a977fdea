"""In the manner of the DCGAN tutorial. Only the generator is named, unless the second argument is "both"."""

import random
import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset

import onward

nz, num_epochs, real_label, fake_label = 4, 4, 1.0, 0.0

random.seed(999)
torch.manual_seed(999)
dataset = TensorDataset(torch.randn(60, 1, 8, 8).tanh())

netG = nn.Sequential(
    nn.ConvTranspose2d(nz, 4, 4, bias=False),
    nn.BatchNorm2d(4),
    nn.ReLU(True),
    nn.ConvTranspose2d(4, 1, 4, 2, 1, bias=False),
    nn.Tanh(),
)
netD = nn.Sequential(
    nn.Conv2d(1, 4, 4, 2, 1, bias=False),
    nn.BatchNorm2d(4),
    nn.LeakyReLU(0.2, True),
    nn.Conv2d(4, 1, 4, bias=False),
    nn.Sigmoid(),
)
criterion = nn.BCELoss()
fixed_noise = torch.randn(4, nz, 1, 1)
optimizerD = torch.optim.Adam(netD.parameters(), lr=0.002, betas=(0.5, 0.999))
optimizerG = torch.optim.Adam(netG.parameters(), lr=0.002, betas=(0.5, 0.999))

if sys.argv[2:] == ["both"]:
    run = onward.Run(sys.argv[1], netG=netG, netD=netD, optG=optimizerG, optD=optimizerD, save_every=5)
else:
    run = onward.Run(sys.argv[1], model=netG, optimizer=optimizerG, save_every=5)

img_list, G_losses, D_losses = [], [], []
iters = 0
for epoch in run.epochs(num_epochs):
    for i, data in enumerate(run.batches(dataset, batch_size=8), 0):
        netD.zero_grad()
        real = data[0]
        label = torch.full((len(real),), real_label)
        errD_real = criterion(netD(real).view(-1), label)
        errD_real.backward()
        fake = netG(torch.randn(len(real), nz, 1, 1))
        label.fill_(fake_label)
        errD_fake = criterion(netD(fake.detach()).view(-1), label)
        errD_fake.backward()
        errD = errD_real + errD_fake
        optimizerD.step()

        netG.zero_grad()
        label.fill_(real_label)
        errG = criterion(netD(fake).view(-1), label)
        errG.backward()
        optimizerG.step()

        run.log(errD=errD, errG=errG, i=i)
        G_losses.append(errG.item())
        D_losses.append(errD.item())
        if iters % 6 == 0 or (epoch == num_epochs - 1 and i == 7):
            with torch.no_grad():
                img_list.append(netG(fixed_noise).detach().cpu())
        iters += 1

print("final:", iters, G_losses, D_losses, [images.sum().item() for images in img_list])
print("final:", [value.tolist() for value in netD.state_dict().values()])
