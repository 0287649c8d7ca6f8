import scipy.fft
from numpy import fft

from op_table import Case, positive, real


def complex_transforms(x, y):
    z = x + 1j * y
    return (
        fft.fft(x),
        fft.fft(z, 7, 0, "ortho"),
        fft.ifft(z, n=3, norm="forward"),
        fft.fft2(z),
        fft.ifft2(x),
        fft.fftn(z, (2, 6), (2, 0)),
        fft.ifftn(z, norm="ortho"),
        fft.fftshift(z),
        fft.ifftshift(x, axes=(0, 2)),
    )


def real_transforms(x, y):
    z = x + 1j * y
    return (
        fft.rfft(x),
        fft.rfft(x, axis=0, norm="forward"),
        fft.rfft(x, 1),
        fft.irfft(z),
        fft.irfft(z, 5, norm="ortho"),
        fft.irfft(x, 11, 0),
        fft.hfft(z, 7),
        fft.ihfft(x, norm="ortho"),
        fft.rfft2(x, (3, 6)),
        fft.irfftn(z),
        fft.irfft2(z, (5, 5)),
    )


def trigonometric(transform):
    options = [{}, {"norm": "ortho"}, {"norm": "forward", "orthogonalize": True}]
    return lambda x: [transform(x, kind, **given) for kind in (1, 2, 3, 4) for given in options]


CASES = [
    Case("complex", complex_transforms, real(3, 4, 5), real(3, 4, 5)),
    Case("real", real_transforms, real(4, 5), real(4, 5)),
    Case("frequencies", lambda d: (fft.fftfreq(5, d), scipy.fft.fftfreq(4, d), fft.rfftfreq(6, d=d)), positive()),
    Case(
        "scipy",
        lambda x: (
            scipy.fft.fft(x, 6, workers=2),
            scipy.fft.rfftn(x, axes=0),
            scipy.fft.irfft2(x * (1 + 2j)),
            scipy.fft.hfft2(x * (1 + 2j)),
            scipy.fft.ihfftn(x, (3,)),
            scipy.fft.fftshift(x, 1),
            scipy.fft.dctn(x * (1 + 2j), norm="ortho"),
            scipy.fft.dctn(x, norm="ortho", orthogonalize=False),
            scipy.fft.idctn(x, 3, (3, 6)),
            scipy.fft.dstn(x, axes=[0]),
            scipy.fft.dct(x, 2, 3, 0, "ortho"),
        ),
        real(4, 5),
    ),
    *(Case(name, trigonometric(getattr(scipy.fft, name)), real(2, 5)) for name in ("dct", "idct", "dst", "idst")),
]
