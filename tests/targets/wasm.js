// The answers of a module, which gets no imports, to some frames. All three are in Base64.
async ([code, frames]) => {
  const bytes = (text) => Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
  const net = (await WebAssembly.instantiate(bytes(code))).instance.exports;
  const xs = new Float32Array(bytes(frames).buffer);
  const x = new Float32Array(net.memory.buffer, net.reset(), net.inputs());
  let answers = "";
  for (let at = 0; at < xs.length; at += x.length) {
    x.set(xs.subarray(at, at + x.length));
    answers += String.fromCharCode(...new Uint8Array(net.memory.buffer, net.step(), 4 * net.outputs()));
  }
  return btoa(answers);
}
