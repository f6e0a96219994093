"""Data sets, the orders to visit them in, and the loader that makes batches of them."""

from microtorch.utils.data.collate import default_collate as default_collate, default_convert as default_convert
from microtorch.utils.data.dataloader import DataLoader as DataLoader
from microtorch.utils.data.dataset import *
from microtorch.utils.data.distributed import DistributedSampler as DistributedSampler
from microtorch.utils.data.sampler import *
from microtorch.utils.data.workers import get_worker_info as get_worker_info
