from caffe.cli import main

raise SystemExit(main())
