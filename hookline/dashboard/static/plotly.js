// Loads the chart library when a chart is first wanted. It is large, and the other tabs do without it.

let loading;

export const plotly = () =>
  (loading ??= new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: "plotly/plotly.min.js" });
    script.onload = () => resolve(window.Plotly);
    script.onerror = () => reject(new Error("The chart library did not load. Reload the page."));
    document.head.append(script);
  }));
