from mlx_referee.cli import main

raise SystemExit(main())
