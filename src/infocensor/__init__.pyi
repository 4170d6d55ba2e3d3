from .attacks.attacker import Attacker as Attacker
from .auditing.api import audit as audit
from .auditing.findings import Audit as Audit
from .exporting.package import export_model as export_model
from .fitting.api import fit as fit
from .fitting.transformer import CensorTransformer as CensorTransformer
from .leakage.api import certify as certify
from .leakage.certificate import Certificate as Certificate
from .models.censor import Censor as Censor
from .models.loss import InfoCensorLoss as InfoCensorLoss
from .models.methods.base import Method as Method
from .models.networks.base import Architecture as Architecture
from .serving.model import Model as Model
from .serving.model import load as load
from .serving.model import wrap as wrap
from .support.errors import InputError as InputError
from .support.spec import Spec as Spec

__version__: str
