from normopt.host.progress import step
from normopt.report.records import Report
from normopt.targets.base import Candidate, Target
from normopt.targets.cuda import examination


class Cuda(Target):
    recipe, training_recipe = "cuda", "train-cuda"

    def check(self, candidate: Candidate, report: Report) -> list[str]:
        device = examination.find_gpu(candidate.probes["example"].inputs)
        if device is None:
            report.notices.append(examination.NO_GPU)
            return []
        with step("Checking on the GPU", report.seconds):
            found = examination.examine(candidate, device)
        report.notices += found.results + found.setbacks
        report.problems += filter(None, [found.problem])
        return found.setbacks
