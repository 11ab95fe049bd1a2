"""All that uses google-genai, through its public interface alone: conversion, addresses, and the gated `Client`."""
