"""Fourier transforms and complex arithmetic, where ATen does not run."""

import torch
from support import whole


def test_a_spectrogram_and_its_gradient(graphics):
    def power(sound):
        window = torch.hann_window(20, device=sound.device)
        spectrum = torch.stft(sound, 20, 8, window=window, center=False, return_complex=True)
        return spectrum[..., :-1].abs() ** 2

    graphics.check(power, torch.randn(2, 60).requires_grad_(), dynamic=True)


def test_windows(graphics):
    def windows(x):
        kinds = torch.hamming_window, torch.blackman_window, torch.bartlett_window
        made = [kind(9, periodic, device=x.device) for kind in kinds for periodic in (True, False)]
        return x + torch.stack(made)

    graphics.check(windows, torch.zeros(9))


def test_a_correlation_that_is_long_enough_to_be_split(graphics):
    def correlate(x, kernel):
        first, second = torch.fft.rfft(torch.stack([x, kernel]), norm="ortho")
        return torch.fft.irfft(first * second.conj(), norm="ortho")

    graphics.check(correlate, torch.randn(520), torch.randn(520))


def test_a_complex_result_stays_with_aten(graphics):
    report = graphics.check(lambda x: torch.fft.fft(x + 1), whole(6), fallbacks=["fft"])
    assert report.fallbacks


def test_the_gradient_of_a_division_by_a_complex_number(cpu):
    x = whole(3, 2).requires_grad_()
    cpu.check(lambda x: (torch.view_as_complex(x + 1) / 2j).real, x, fallbacks=["aten"])
